// The main loop of a GEMM with few rows. Warpgroups multiply what the producers have loaded.
//
// They take the slots of weights in turn, and each keeps sums of its own. With one matrix those are
// all to be added. With two, such as gate and up, the even warpgroups have the first and the odd
// ones the second, and each pair reads the same input.
#pragma once

#include "cuda/gemm/fragments.cuh"
#include "cuda/gemm/pipeline.cuh"

namespace jx::gemm {

inline constexpr int kWarpgroupWarps = 4;

// With few rows a step's time is all latency, which more warps hide. With many, their sums would
// take the pipelines' room.
template <int kRows>
inline constexpr int kWarpgroups = kRows <= 16 ? 4 : 2;

// The arrivals that free a slot of each pipeline.
inline constexpr int kWeightArrivals = kWarpgroupWarps;
template <int kRows>
inline constexpr int kInputArrivals = kWarpgroups<kRows> * kWarpgroupWarps;

// A tile's sums from each warpgroup, in shared memory. The padding spreads rows over the banks.
template <int kRows>
struct alignas(16) TileSums {
  float of[kWarpgroups<kRows>][kRows][kBox + 4];
};

// A warpgroup waits for a slot's phase without having seen the phase before it, so that phase must
// be known to be complete. It is if the same warpgroup had it, or if it is older than all the loads
// that can be in flight.
constexpr int MaxInFlight(int slots, int warpgroups) {
  return slots % warpgroups ? slots - warpgroups : slots;
}

// The slots that a block's tiles have taken so far. It is in shared memory, and starts as zeros.
struct Progress {
  uint32_t weights, input;
};

// A thread's sums of a tile, for two columns.
template <int kRows>
struct ThreadSums {
  float d[kRows / 8][4];

  // Calls `body(row, i, sum)` for each, where i is 0 or 1 for the column.
  template <class Body>
  JX_DEVICE void ForEach(uint32_t lane, Body body) const {
    JX_UNROLL
    for (int i = 0; i < kRows / 2; i++)
      body(i / 4 * 8 + lane % 4 * 2 + i % 2, i % 4 / 2, d[i / 4][i % 4]);
  }
};

// The input is `kGathered` if `GatherInput` loads it.
template <class T, int kRows, bool kGathered = false>
class MainLoop {
 public:
  JX_DEVICE MainLoop(const Pipeline& weights, const Pipeline& input, Progress& progress)
      : weights_(weights),
        input_(input),
        progress_(progress),
        warp_(__shfl_sync(~0u, threadIdx.x / 32, 0)) {}

  // Multiplies `steps` steps of the `matrices` matrices, whose views `view_of(i)` gives, and stores
  // the sums. `before_store()` is a barrier of the callers, after which `sums` is free. They must
  // pass another before they read `sums` or call again.
  template <class ViewOf, class BeforeStore>
  JX_DEVICE void Run(ViewOf view_of, int matrices, int steps, TileSums<kRows>& sums,
                     BeforeStore before_store) {
    const int shift = matrices - 1, first = warpgroup() >> shift;
    Pipeline weights = weights_, input = input_;
    weights.Skip(progress_.weights + warpgroup()), input.Skip(progress_.input + first);
    ThreadSums<kRows> own{};
    Accumulate(view_of(warpgroup() & shift), weights, input, first, steps, shift, own.d);
    before_store();
    if (threadIdx.x == 0) progress_.weights += matrices * steps, progress_.input += steps;
    const uint32_t lane = ptx::FreshThreadIndex() % 32;
    const Columns columns = ColumnsOf(view_of(warpgroup() & shift), lane);
    own.ForEach(lane,
                [&](int row, int i, float sum) { sums.of[warpgroup()][row][columns.of[i]] = sum; });
  }

  // For the launch's last matmul, in the place of `Run`. Each warpgroup has 64 columns of its own,
  // so its sums stay in registers and no barrier is needed. `tiles` came before this one.
  JX_DEVICE ThreadSums<kRows> RunApart(const WeightView& view, int steps, int tiles) const {
    Pipeline weights = weights_, input = input_;
    weights.Skip(progress_.weights + tiles * steps * kGroups + warpgroup());
    input.Skip(progress_.input + tiles * steps);
    ThreadSums<kRows> own{};
    Accumulate(view, weights, input, 0, steps, kGroups / 2, own.d);
    return own;
  }

  // The two of its warpgroup's 64 for which a thread has sums.
  struct Columns {
    int of[2];
  };
  JX_DEVICE Columns ColumnsOf(const WeightView& view, uint32_t lane) const {
    const bool interleaved = IsInterleaved(view);
    const int low = warp_ % kWarpgroupWarps * 16 + lane / 4 * (interleaved ? 2 : 1);
    return {low, low + (interleaved ? 1 : 8)};
  }

  JX_DEVICE int warpgroup() const { return warp_ / kWarpgroupWarps; }

 private:
  using Step = InputStep<kRows>;
  static constexpr int kGroups = kWarpgroups<kRows>, kEights = kRows / 8;
  static constexpr int kBoxesAtOnce = kRows > 16 ? 1 : 2;  // As many as the registers hold.

  // 2^shift warpgroups share each slot of the input, and take turns at the steps with the others.
  JX_DEVICE void Accumulate(const WeightView& view, Pipeline& weights, Pipeline& input, int first,
                            int steps, int shift, float (&d)[kEights][4]) const {
    const int stride = kGroups >> shift;
    const uint32_t lane = ptx::FreshThreadIndex() % 32;
    WithFormat<T>(view, [&]<class Format>(Format) {
      JX_NO_UNROLL
      for (int step = first; step < steps; step += stride) {
        weights.AwaitData();
        JX_UNROLL
        for (int box = 0; box < 2; box += kBoxesAtOnce) {
          Vector a[4 * kBoxesAtOnce];
          JX_UNROLL
          for (int i = 0; i < kBoxesAtOnce; i++) {
            Format::Load(weights.data() + (box + i) * Format::kBoxBytes, warp_ % kWarpgroupWarps,
                         lane, a + 4 * i);
          }
          __syncwarp();
          if (lane == 0 && box + kBoxesAtOnce == 2) weights.Release(1);
          if (box == 0) input.AwaitData();
          if (box == 0 && kGathered && Step::kSwizzled) ptx::FenceBeforeWgmma();
          Multiply(d, a, input.data() + box * Step::kBoxBytes, lane);
        }
        __syncwarp();
        if (lane == 0) input.Release(stride);
        weights.Advance(kGroups), input.Advance(stride);
      }
    });
  }

  // With more than 16 rows, four warps that each loaded the input would saturate shared memory.
  static JX_DEVICE void Multiply(float (&d)[kEights][4], Vector (&a)[4 * kBoxesAtOnce],
                                 uint32_t input, uint32_t lane) {
    if constexpr (ptx::kHasWgmma && Step::kSwizzled) {
      ptx::WgmmaFence();
      JX_UNROLL
      for (int i = 0; i < 4 * kBoxesAtOnce; i++) {
        ptx::Wgmma<kIsBFloat16<T>>(d, a[i], input + i / 4 * Step::kBoxBytes + i % 4 * 32);
      }
      ptx::WgmmaWait(d);
    } else {
      JX_UNROLL
      for (int i = 0; i < 2 * kBoxesAtOnce; i++) {
        JX_UNROLL
        for (int e = 0; e < kEights; e++) {
          const uint32_t row = lane % 8, vector = lane / 8;
          const Vector b = ptx::LoadMatrices<false>(
              input + 8 * e * 2 * Step::kBoxK +
              (Step::kSwizzled ? i / 2 * Step::kBoxBytes + Swizzle128(row, i % 2 * 4 + vector)
                               : row * 2 * Step::kBoxK + (4 * i + vector) * 16));
          ptx::Mma<kIsBFloat16<T>>(d + e, a[2 * i], b.words);
          ptx::Mma<kIsBFloat16<T>>(d + e, a[2 * i + 1], b.words + 2);
        }
      }
    }
  }

  const Pipeline weights_, input_;
  Progress& progress_;
  const uint32_t warp_;
};

}  // namespace jx::gemm
