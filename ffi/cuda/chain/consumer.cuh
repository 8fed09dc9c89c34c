// The warpgroups of a block that multiply, finish tiles, and take the rows of each all-reduce.
#pragma once

#include "cuda/chain/counter.cuh"
#include "cuda/chain/steps.cuh"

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
    SelectLayers(shared_);
    // The first weights take longer to come than a peer's handshake does.
    exchange_.AwaitHandshake();
    JX_NO_UNROLL
    for (const StageGrid* grid = shared_.parameters.layout.stage;; grid++) {
      const Stage& stage = plan().stage[grid->index];
      grid->schedule.ForEach(blockIdx.x,
                             [&](const gemm::Work& work) { RunTile(stage, *grid, work); });
      const bool writes = int(blockIdx.x) < grid->writers;
      if (writes && stage.kind == Kind::kRow) FinishRows<T>(exchange_, shared_, stage, *grid);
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

  JX_DEVICE void RunTile(const Stage& stage, const StageGrid& grid, const gemm::Work& work) {
    const int matrices = MatricesAtOnce(stage);
    const Matrix* first = &plan().matrix[plan().MatrixOf(stage, work.tile)];
    const int column = (work.tile - first->first_tile) * kTileColumns;

    MultiplyTile<kRows>(
        shared_.channels,
        [&] {
          main_loop_.Run([&](int i) -> const WeightView& { return first[i].weight; }, matrices,
                         work.steps, sums_, Consumers::Sync);
        },
        [&](int matrix, bool is_bias, int at, bool wanted) {
          const Matrix& own = first[matrix & (matrices - 1)];
          return LoadedChannel<T>(is_bias ? own.bias : own.scale, column + at,
                                  wanted ? own.columns : 0, is_bias ? kNoBias : kNoScale);
        });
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
    const PairEpilogue<T, Consumers> epilogue(exchange_, stage, matrix, column + 2 * lane,
                                              shared_.channels[0].OfLane(lane),
                                              shared_.channels[1].OfLane(lane));
    const bool gated = stage.kind == Kind::kGated, stale = shared_.stale_input;
    int row[kRowsPerWarp];
    LaneSums sums[kRowsPerWarp];
    bool wanted[kRowsPerWarp];
    JX_UNROLL
    for (int i = 0; i < kRowsPerWarp; i++) {
      row[i] = first_row + i * kConsumerWarps;
      wanted[i] = row[i] < rows;
      sums[i] = ReadSums(sums_, row[i], lane);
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

  Exchange<Consumers>& exchange_;
  Shared& shared_;
  gemm::TileSums<kRows>& sums_;
  gemm::MainLoop<T, kRows> main_loop_;
};

}  // namespace jx::chain
