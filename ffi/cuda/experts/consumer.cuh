// The warpgroups of a block that multiply by the experts, and then add up each row.
#pragma once

#include "core/chain/experts.h"
#include "cuda/chain/counter.cuh"
#include "cuda/chain/steps.cuh"
#include "cuda/experts/shared.cuh"

namespace jx::experts {

template <class T, int kRows>
class Consumer {
 public:
  JX_DEVICE Consumer(Exchange<Consumers>& exchange, Shared<kRows>& shared,
                     gemm::TileSums<kRows>& sums, const gemm::Pipeline& weights,
                     const gemm::Pipeline& input)
      : exchange_(exchange),
        shared_(shared),
        sums_(sums),
        main_loop_(weights, input, shared.progress) {}

  JX_DEVICE void Run() {
    SelectLayers(shared_);
    exchange_.AwaitHandshake();
    JX_NO_UNROLL
    for (int s = 0; s < plan().stages && shared_.tilings[s].width == 1; s++) {
      grid(s).schedule.ForEach(blockIdx.x, [&](const gemm::Work& work) { RunTile(s, work); });
      if (s != last()) AddWriter(s);
    }
    if (kHasWideTiles<kRows> && shared_.tilings[last()].width > 1) RunWideTiles();
    if (plan().stages == 1) return ZeroOtherRows();
    AddWriter(1);
    SendSums();
    if (int(blockIdx.x) < grid(1).writers)
      FinishRows<T>(exchange_, shared_, plan().stage[1], grid(1));
  }

 private:
  JX_DEVICE const Plan& plan() const { return shared_.parameters.plan; }
  JX_DEVICE const StageGrid& grid(int s) const { return shared_.parameters.layout.stage[s]; }

  JX_DEVICE int last() const { return plan().stages - 1; }
  JX_DEVICE const Matrix& last_matrix() const {
    return plan().matrix[plan().stage[last()].first_matrix];
  }

  JX_DEVICE void AddWriter(int s) const {
    if (int(blockIdx.x) >= shared_.BlocksOf(s)) return;
    Consumers::Sync();
    if (threadIdx.x == 0) Counter(exchange_, grid(s).counter).AddWriter();
  }

  JX_DEVICE void RunTile(int s, const gemm::Work& work) {
    const Stage& stage = plan().stage[s];
    const Matrix* first = &plan().matrix[stage.first_matrix];
    const int matrices = MatricesAtOnce(stage);
    MultiplyTile<kRows>(
        shared_.channels,
        [&] {
          main_loop_.Run([&](int i) -> const WeightView& { return first[i].weight; }, matrices,
                         work.steps, sums_, Consumers::Sync);
        },
        [&](int i, bool is_bias, int at, bool wanted) {
          const Matrix& own = first[i & (matrices - 1)];
          const Tile tile = shared_.sorted.TileAt(shared_.tilings[s], work.tile);
          if (gemm::ptx::FreshThreadIndex() == kConsumerThreads - 1) shared_.tile[turn_] = tile;
          return ExpertChannel<T>(own, is_bias, tile.expert,
                                  wanted ? tile.column + at : own.columns);
        });
    FinishTile(s, *first, work);
  }

  // A warp takes a row of the tile, and each lane two of its columns.
  JX_DEVICE void FinishTile(int s, const Matrix& matrix, const gemm::Work& work) {
    const Tile tile = shared_.tile[turn_];
    turn_ ^= 1;
    const Stage& stage = plan().stage[s];
    const uint32_t thread = gemm::ptx::FreshThreadIndex(), lane = thread % 32;
    const int column = tile.column + 2 * lane;
    JX_NO_UNROLL
    for (int row = thread / 32; row < tile.count; row += kConsumerWarps) {
      LaneSums sums = ReadSums(sums_, row, lane);
      if (shared_.stale_input) sums.even = {NaN(), NaN()};
      if (work.slices > 1) {  // Lanes past the matrix's edge take part, which keeps the warp whole.
        const SplitK split_k(exchange_, grid(s), work, Min(kRows, plan().rows), lane);
        split_k.Send(row, sums);
        if (grid(s).slice_of(row) != work.slice) continue;
        sums = split_k.Total(row);
      }
      if (!exchange_.ok()) sums.even = {NaN(), NaN()};
      if (column >= matrix.columns) continue;
      FinishExpertPair<T, Consumers>(shared_.routing, stage, matrix, tile.first + row, column,
                                     stage.kind == Kind::kGated ? sums.even : sums.even + sums.odd,
                                     sums.odd, shared_.channels[0].OfLane(lane),
                                     shared_.channels[1].OfLane(lane));
    }
  }

  // Only the last stage, which has no activation, can have them. Each thread stores the sums that
  // it holds.
  JX_DEVICE void RunWideTiles() {
    if (main_loop_.warpgroup() >= gemm::kWarpgroups<kRows>) return;
    auto tile = [](int turn) { return int(blockIdx.x + turn * gridDim.x); };
    JX_NO_UNROLL
    for (int turn = 0; tile(turn) < grid(last()).schedule.whole_tiles; turn++) {  // None is split.
      auto multiply = [&] {
        return main_loop_.RunApart(last_matrix().weight, grid(last()).schedule.steps, turn);
      };
      // With few rows there are registers to spare, and the channels load during the main loop.
      if constexpr (kRows <= 8) {
        const WideColumns columns = WideColumnsOf(tile(turn));
        StoreWide(columns, multiply());
      } else {
        const gemm::ThreadSums<kRows> sums = multiply();
        StoreWide(WideColumnsOf(tile(turn)), sums);
      }
    }
  }

  // A thread's two columns of a wide tile.
  struct WideColumns {
    int first, count;  // Of the tile's positions.
    int at[2];
    LoadedChannel<T> scales[2], biases[2];
  };

  JX_DEVICE WideColumns WideColumnsOf(int index) const {
    const Matrix& matrix = last_matrix();
    const Tile tile = shared_.sorted.TileAt(shared_.tilings[last()], index);
    const auto own = main_loop_.ColumnsOf(matrix.weight, gemm::ptx::FreshThreadIndex() % 32);
    auto at = [&](int i) {
      return tile.column + main_loop_.warpgroup() * kTileColumns + own.of[i];
    };
    auto load = [&](bool is_bias, int i) {
      return ExpertChannel<T>(matrix, is_bias, tile.expert, at(i));
    };
    return {tile.first,
            tile.count,
            {at(0), at(1)},
            {load(false, 0), load(false, 1)},
            {load(true, 0), load(true, 1)}};
  }

  JX_DEVICE void StoreWide(const WideColumns& own, const gemm::ThreadSums<kRows>& sums) const {
    const Matrix& matrix = last_matrix();
    const bool failed = shared_.stale_input || !exchange_.ok(), fp32 = matrix.fp32_result;
    const float share = BiasShare(shared_.routing, plan().stage[last()]);
    const int columns = matrix.columns;
    std::byte* const result = matrix.result + own.first * matrix.result_row_bytes();
    sums.ForEach(gemm::ptx::FreshThreadIndex() % 32, [&](int row, int i, float sum) {
      if (row >= own.count || own.at[i] >= columns) return;
      const float y[2] = {failed ? NaN()
                                 : sum * own.scales[i].value() + own.biases[i].value() * share};
      const uint32_t at = row * columns + own.at[i];
      if (fp32) reinterpret_cast<float*>(result)[at] = y[0];
      if (!fp32) reinterpret_cast<uint16_t*>(result)[at] = T::Narrow(y);
    });
  }

  // A `ragged_dot` gives zeros for the rows that are in no group.
  JX_DEVICE void ZeroOtherRows() const {
    const Matrix& matrix = plan().matrix[0];
    const size_t vectors = matrix.result_row_bytes() / sizeof(Vector);
    JX_NO_UNROLL
    for (size_t v = shared_.sorted.end * vectors + blockIdx.x * kConsumerThreads + threadIdx.x;
         v < plan().rows * vectors; v += gridDim.x * kConsumerThreads) {
      reinterpret_cast<Vector*>(matrix.result)[v] = {};
    }
  }

  // The blocks take turns at runs of 32 vectors of a row.
  JX_DEVICE void SendSums() {
    const Stage& stage = plan().stage[1];
    const uint32_t per_row = CeilDiv(stage.all_reduce.vectors, 32), runs = per_row * plan().rows;
    if (blockIdx.x >= runs) return;
    const Counter counter(exchange_, grid(1).counter);
    if (Consumers::Warp() == 0) counter.AwaitWriters(shared_.BlocksOf(1), 0);
    exchange_.AwaitHandshake();  // All consumers now see the experts' results, or have given up.
    if (threadIdx.x == kConsumerThreads - 1) {
      counter.AddReader(shared_.BlocksOf(1), Min(runs, gridDim.x));
    }
    const uint32_t thread = gemm::ptx::FreshThreadIndex();
    JX_NO_UNROLL
    for (uint32_t run = blockIdx.x + thread / 32 * gridDim.x; run < runs;
         run += kConsumerWarps * gridDim.x) {
      const int row = run / per_row, v = (run - row * per_row) * 32 + thread % 32;
      if (v < stage.all_reduce.vectors) SendExpertsSum<T>(exchange_, stage, row, v);
    }
    __syncwarp();
  }

  Exchange<Consumers>& exchange_;
  Shared<kRows>& shared_;
  gemm::TileSums<kRows>& sums_;
  gemm::MainLoop<T, kRows, true> main_loop_;
  bool turn_ = false;
};

}  // namespace jx::experts
