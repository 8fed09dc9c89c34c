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
    for (int s = 0; s < plan().stages; s++) {
      grid(s).schedule.ForEach(blockIdx.x, [&](const gemm::Work& work) { RunTile(s, work); });
      if (plan().stages == 1) return ZeroOtherRows();
      if (int(blockIdx.x) >= shared_.BlocksOf(s)) continue;
      Consumers::Sync();
      if (threadIdx.x == 0) Counter(exchange_, grid(s).counter).AddWriter();
    }
    SendSums();
    if (int(blockIdx.x) < grid(1).writers)
      FinishRows<T>(exchange_, shared_, plan().stage[1], grid(1));
  }

 private:
  static constexpr int kGroups = gemm::kWarpgroups<kRows>;

  JX_DEVICE const Plan& plan() const { return shared_.parameters.plan; }
  JX_DEVICE const StageGrid& grid(int s) const { return shared_.parameters.layout.stage[s]; }

  JX_DEVICE void RunTile(int s, const gemm::Work& work) {
    const Tiling& tiling = shared_.tilings[s];
    const Matrix* first = &plan().matrix[plan().stage[s].first_matrix];
    auto matrix = [&](int i) -> const Matrix& {
      return first[tiling.width > 1 ? 0 : i & (tiling.matrices - 1)];
    };
    const Tile tile = shared_.sorted.TileAt(tiling, work.tile);
    MultiplyTile<kRows, kGroups>(
        shared_.channels,
        [&] {
          main_loop_.Run([&](int i) -> const WeightView& { return matrix(i).weight; },
                         tiling.matrices, work.steps, sums_, Consumers::Sync);
        },
        [&](int i, bool is_bias, int at, bool) {
          const int column = tile.column + (i & (tiling.width - 1)) * kTileColumns + at;
          return ExpertChannel<T>(matrix(i), is_bias, tile.expert, column);
        });
    FinishTile(s, *first, work, tile);
  }

  // A warp takes 64 columns of a row at a time, and each lane two of those.
  JX_DEVICE void FinishTile(int s, const Matrix& matrix, const gemm::Work& work, const Tile& tile) {
    const Stage& stage = plan().stage[s];
    const uint32_t thread = gemm::ptx::FreshThreadIndex(), lane = thread % 32;
    const bool is_wide = shared_.tilings[s].width > 1;
    const int part = is_wide ? thread / 32 % kGroups : 0;
    const int column = tile.column + part * kTileColumns + 2 * lane;
    JX_NO_UNROLL
    for (int row = thread / 32 / (is_wide ? kGroups : 1); row < tile.count;
         row += kConsumerWarps / (is_wide ? kGroups : 1)) {
      LaneSums sums = is_wide ? LaneSums{ReadSums(sums_, part, row, lane), {-0.0f, -0.0f}}
                              : ReadSums(sums_, row, lane);
      if (work.slices > 1) {  // Lanes past the matrix's edge take part, which keeps the warp whole.
        const SplitK split_k(exchange_, grid(s), work, Min(kRows, plan().rows), lane);
        if (shared_.stale_input) sums.even = {NaN(), NaN()};
        split_k.Send(row, sums);
        if (grid(s).slice_of(row) != work.slice) continue;
        sums = split_k.Total(row);
      }
      if (shared_.stale_input || !exchange_.ok()) sums.even = {NaN(), NaN()};
      if (column >= matrix.columns) continue;
      FinishExpertPair<T, Consumers>(shared_.routing, stage, matrix, tile.first + row, column,
                                     stage.kind == Kind::kGated ? sums.even : sums.even + sums.odd,
                                     sums.odd, shared_.channels[part].OfLane(lane),
                                     shared_.channels[1].OfLane(lane));
    }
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
};

}  // namespace jx::experts
