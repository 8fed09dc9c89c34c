// The warpgroups of a block that multiply, finish tiles, and take the rows of each all-reduce.
#pragma once

#include "cuda/chain/counter.cuh"
#include "cuda/chain/shared.cuh"
#include "cuda/chain/split_k.cuh"

namespace jx::chain {

template <class T, int kRows>
class Consumer {
 public:
  JX_DEVICE Consumer(Exchange<Consumers>& exchange, Shared& shared, gemm::TileSums<kRows>& sums,
                     const gemm::Pipeline& weights, const gemm::Pipeline& input)
      : exchange_(exchange),
        shared_(shared),
        sums_(sums),
        main_loop_(weights, input, shared.progress) {}

  JX_DEVICE void Run() {
    SelectLayers();
    // The first weights take longer to come than a peer's handshake does.
    exchange_.AwaitHandshake();
    JX_NO_UNROLL
    for (const StageGrid* grid = shared_.parameters.layout.stage;; grid++) {
      const Stage& stage = plan().stage[grid->index];
      grid->schedule.ForEach(blockIdx.x,
                             [&](const gemm::Work& work) { RunTile(stage, *grid, work); });
      const bool writes = int(blockIdx.x) < grid->writers;
      if (writes && stage.kind == Kind::kRow) FinishRows(stage, *grid);
      if (grid->index + 1 == plan().stages) break;
      if (int(blockIdx.x) >= grid->writers) continue;
      const Counter counter(exchange_, grid->counter);
      Consumers::Sync();
      if (threadIdx.x == 0) counter.AddWriter();
    }
  }

 private:
  static constexpr int kRowsPerWarp = kRows > kConsumerWarps ? 2 : 1;  // At a time.

  JX_DEVICE Plan& plan() const { return shared_.parameters.plan; }

  JX_DEVICE void SelectLayers() const {
    const int index = Consumers::Lane();
    if (Consumers::Warp() == 0 && index < kMaxMatrices) {
      SelectLayer(plan().matrix[index], shared_.layers[index]);
    }
    if (Consumers::Warp() == 1 && index < plan().stages) {
      SelectLayer(plan().stage[index], shared_.layers[plan().stage[index].first_matrix]);
    }
  }

  JX_DEVICE void RunTile(const Stage& stage, const StageGrid& grid, const gemm::Work& work) {
    const int matrices = MatricesAtOnce(stage);
    const Matrix* first = &plan().matrix[plan().MatrixOf(stage, work.tile)];
    const int column = (work.tile - first->first_tile) * kTileColumns;

    auto multiply = [&] {
      main_loop_.Run([&](int i) -> const WeightView& { return first[i].weight; }, matrices,
                     work.steps, sums_, Consumers::Sync);
    };
    // The last two warpgroups load `Shared::channels`, which they store once the main loop is over.
    constexpr uint32_t kChannels = sizeof(Shared::channels) / sizeof(float);
    constexpr bool kAllMultiply = gemm::kWarpgroups<kRows> == 4;
    const uint32_t index = gemm::ptx::FreshThreadIndex() - (kConsumerThreads - kChannels);
    if (kAllMultiply || index < kChannels) {
      const bool is_bias = index / kTileColumns % 2;
      const Matrix& own = first[index / (2 * kTileColumns) & (matrices - 1)];
      const LoadedChannel<T> channel(is_bias ? own.bias : own.scale, column + index % kTileColumns,
                                     index < kChannels ? own.columns : 0,
                                     is_bias ? kNoBias : kNoScale);
      kAllMultiply ? multiply() : Consumers::Sync();
      if (index < kChannels) reinterpret_cast<float*>(shared_.channels)[index] = channel.value();
    } else {
      multiply();
    }
    Consumers::Sync();
    const uint32_t thread = gemm::ptx::FreshThreadIndex();
    JX_NO_UNROLL
    for (int row = thread / 32; row < plan().rows; row += kRowsPerWarp * kConsumerWarps) {
      FinishTile(stage, *first, column, grid, work, row, thread % 32);
      if (kRows <= kRowsPerWarp * kConsumerWarps) break;
    }
  }

  // A warp takes a row of the tile, and each lane two of its columns.
  JX_DEVICE void FinishTile(const Stage& stage, const Matrix& matrix, int column,
                            const StageGrid& grid, const gemm::Work& work, int first_row,
                            int lane) {
    const int rows = plan().rows;
    auto channels = [&](int m) {
      return PairChannels{shared_.channels[m][0][lane], shared_.channels[m][1][lane]};
    };
    const PairEpilogue<T, Consumers> epilogue(exchange_, stage, matrix, column + 2 * lane,
                                              channels(0), channels(1));
    const bool gated = stage.kind == Kind::kGated, stale = shared_.stale_input;
    int row[kRowsPerWarp];
    LaneSums sums[kRowsPerWarp];
    bool wanted[kRowsPerWarp];
    JX_UNROLL
    for (int i = 0; i < kRowsPerWarp; i++) {
      row[i] = first_row + i * kConsumerWarps;
      wanted[i] = row[i] < rows;
      auto of = [&](int group) { return reinterpret_cast<Pair*>(sums_.of[group][row[i]])[lane]; };
      sums[i] = {of(0), of(1)};
      if constexpr (gemm::kWarpgroups<kRows> == 4) sums[i] = {of(0) + of(2), of(1) + of(3)};
      if (stale) sums[i].even = {NaN(), NaN()};
    }
    if (work.slices > 1) {  // Lanes past the matrix's edge take part, which keeps the warp whole.
      const SplitK split_k(exchange_, grid, work, rows, lane);
      JX_UNROLL
      for (int i = 0; i < kRowsPerWarp; i++) {
        if (wanted[i]) split_k.Send(row[i], sums[i]);
        wanted[i] &= grid.slice_of(first_row + i) == work.slice;
      }
      JX_UNROLL
      for (int i = 0; i < kRowsPerWarp; i++) {
        if (wanted[i]) sums[i] = split_k.Total(row[i]);
      }
    }
    Pair first[kRowsPerWarp], up[kRowsPerWarp];
    JX_UNROLL
    for (int i = 0; i < kRowsPerWarp; i++) {
      first[i] = gated ? sums[i].even : sums[i].even + sums[i].odd;
      up[i] = sums[i].odd;
    }
    if (epilogue.in_matrix()) epilogue(row, first, up, [&](int i) { return wanted[i]; });
  }

  // Team t of block b takes row t * blocks + b, and so on. The block has sent all its tiles.
  JX_DEVICE void FinishRows(const Stage& stage, const StageGrid& grid) {
    int turn = 0;
    JX_NO_UNROLL
    for (int first = blockIdx.x; first < plan().rows;
         first += grid.writers * (kConsumerWarps >> grid.team_shift)) {
      const int rows = plan().rows, shift = grid.team_shift, blocks = grid.writers;
      const uint32_t thread = gemm::ptx::FreshThreadIndex();
      const int row = first + (thread / 32 >> shift) * blocks;
      RowTeam team(shared_.chunk_sums, turn, thread, shift,
                   row < rows ? stage.all_reduce.vectors : 0);
      FinishRow<T>(exchange_, stage, row, team);
    }
  }

  Exchange<Consumers>& exchange_;
  Shared& shared_;
  gemm::TileSums<kRows>& sums_;
  gemm::MainLoop<T, kRows> main_loop_;
};

}  // namespace jx::chain
