// The loads of a GEMM. One thread runs each producer that uses TMA.
#pragma once

#include "core/weight_view.h"
#include "cuda/gemm/fragments.cuh"
#include "cuda/gemm/pipeline.cuh"
#include "cuda/gemm/schedule.h"

namespace jx::gemm {

// Walks along K through one tile of a weight. The axes are those of `WeightMap`.
class WeightCursor {
 public:
  JX_DEVICE WeightCursor(const CUtensorMap& map, const WeightView& view, int layer, int column,
                         int k)
      : map_(&map),
        itemsize_(view.itemsize()),
        k_major_(view.k_major()),
        k_end_(view.k.outer > 1 ? view.k.inner : INT_MAX),
        k_(k),
        n_(column),
        layer_(layer) {
    if (view.k.outer > 1) k_outer_ = k / view.k.inner, k_ -= k_outer_ * view.k.inner;
    if (view.n.outer > 1) n_outer_ = column / view.n.inner, n_ -= n_outer_ * view.n.inner;
  }

  // For one expert's matrix. The experts are N's outer axis, and K has none.
  JX_DEVICE WeightCursor(const CUtensorMap& map, const WeightView& view, int layer, int expert,
                         int column, int k)
      : map_(&map),
        itemsize_(view.itemsize()),
        k_major_(view.k_major()),
        k_end_(INT_MAX),
        k_(k),
        n_(column),
        layer_(layer),
        n_outer_(expert) {}

  // Within an expert's matrix.
  JX_DEVICE void Move(int columns, int k) { n_ += columns, k_ += k; }

  JX_DEVICE uint32_t step_bytes() const { return kBox * kStepK * itemsize_; }

  // What lies past the edge of the weight comes as zeros.
  JX_DEVICE void LoadStep(uint32_t to, uint32_t barrier) {
    JX_UNROLL
    for (int box = 0; box < 2; box++, to += step_bytes() / 2) {
      int at[] = {k_major_ ? k_ : n_, k_major_ ? n_ : k_, n_outer_, k_outer_, layer_};
      ptx::TmaLoadOnce(to, map_, at, barrier);
      if (itemsize_ == 4) {  // A swizzled row has at most 128 bytes, so this box comes in halves.
        at[0] += kBox / 2;
        ptx::TmaLoadOnce(to + step_bytes() / 4, map_, at, barrier);
      }
      if ((k_ += kBox) == k_end_) k_ = 0, k_outer_++;
    }
  }

 private:
  const CUtensorMap* map_;
  int itemsize_;
  bool k_major_;
  int k_end_, k_, n_, layer_, k_outer_ = 0, n_outer_ = 0;
};

// Keeps the pipeline as full as it can, but has only a few loads in flight. More would not raise
// the bandwidth, and every small load and store of the GPU would queue behind them.
class WeightProducer {
 public:
  JX_DEVICE explicit WeightProducer(const Pipeline& pipeline)
      : next_(pipeline), oldest_(pipeline) {}

  JX_DEVICE void LoadStep(WeightCursor& cursor, int max_in_flight) {
    JX_NO_UNROLL
    for (; in_flight_ >= max_in_flight; in_flight_--) {
      oldest_.AwaitData();
      oldest_.Advance(1);
    }
    in_flight_++;
    next_.Acquire(cursor.step_bytes());
    cursor.LoadStep(next_.data(), next_.full());
    next_.Advance(1);
  }

 private:
  Pipeline next_, oldest_;
  int in_flight_ = 0;
};

// Rows and K past the edge of the input come as zeros.
template <int kRows>
JX_DEVICE void LoadInput(Pipeline& pipeline, const CUtensorMap& map, const Work& work) {
  using Step = InputStep<kRows>;
  JX_NO_UNROLL
  for (int step = work.first_step; step < work.first_step + work.steps; step++) {
    pipeline.Acquire(Step::kBytes);
    JX_UNROLL
    for (int box = 0; box < Step::kBoxes; box++) {
      ptx::TmaLoad(pipeline.data() + box * Step::kBoxBytes, &map, step * kStepK + box * kBox, 0,
                   pipeline.full());
    }
    pipeline.Advance(1);
  }
}

// Each lane's copies, and then one lane that releases what the warp has stored.
inline constexpr int kGatherArrivals = 32 + 1;

// By a whole warp. Row i of the input is row `row_of(i)` of the 16-bit `[any, k]` at `x`. A slot's
// rows past `count` may hold anything, so their sums mean nothing.
template <int kRows, class RowOf>
JX_DEVICE void GatherInput(Pipeline& pipeline, const std::byte* x, int k, int count, RowOf row_of,
                           const Work& work, uint32_t lane) {
  using Step = InputStep<kRows>;
  constexpr int kTurns = kRows / 4, kRowBytes = 2 * Step::kBoxK;
  // A turn copies four rows, with a lane for each vector of a box. Each turn has its address in
  // registers of its own, since one warp could not otherwise keep up with the weights.
  const int vector = lane % 8, first_row = lane / 8;
  const std::byte* from[kTurns];
  JX_UNROLL
  for (int turn = 0; turn < kTurns; turn++) {
    const size_t row = row_of(Min(4 * turn + first_row, count - 1));
    from[turn] = x + 2 * (row * k + work.first_step * kStepK + 8 * vector);
  }
  auto offset = [&](int row) {
    return Step::kSwizzled ? Swizzle128(row, vector) : row * kRowBytes + 16 * vector;
  };
  const uint32_t offsets[] = {offset(first_row), offset(first_row + 4)};
  JX_NO_UNROLL
  for (int step = work.first_step; step < work.first_step + work.steps; step++) {
    const int at = step * kStepK + 8 * vector, own_rows = count - first_row;
    const int rows[] = {at < k ? own_rows : 0, at + kBox < k ? own_rows : 0};  // By box.
    pipeline.AwaitRoom();
    JX_UNROLL
    for (int turn = 0; turn < kTurns; turn++) {
      // Few rows are bound by latency, and many by the branches between their copies.
      if (Step::kSwizzled ? turn % 2 == 0 && 4 * turn >= count : 4 * turn >= own_rows) break;
      const uint32_t to = pipeline.data() + offsets[turn % 2] + turn / 2 * 8 * kRowBytes;
      JX_UNROLL
      for (int box = 0; box < 2; box++) {
        ptx::CopyAsync(to + box * (Step::kSwizzled ? Step::kBoxBytes : 2 * kBox),
                       from[turn] + box * 2 * kBox, 4 * turn < rows[box]);
      }
    }
    __syncwarp();
    ptx::ArriveAfterCopies(pipeline.full());
    if (lane == 0) ptx::Arrive(pipeline.full(), 1);
    pipeline.Advance(1);
    JX_UNROLL
    for (const std::byte*& each : from) each += 2 * kStepK;
  }
}

}  // namespace jx::gemm
