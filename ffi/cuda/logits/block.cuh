// A GPU's block for the logits kernels. core/logits/block.h explains each member.
#pragma once

#include "core/logits/block.h"
#include "cuda/block.cuh"

namespace jx::cuda {

// `Base` says which threads make the block: `Block` itself, or a role of
// cuda/logits/warp_roles.cuh.
template <class Base>
struct LogitsBlockOf : Base {
  using Base::kLanes, Base::Lane, Base::ShuffleXor, Base::Sync, Base::Thread, Base::Threads,
      Base::WarpReduce;

  static JX_DEVICE void AwaitStats() { ptx::AwaitLastKernel(); }
  static JX_DEVICE void Prefetch(const void* address, int bytes) {
    constexpr int kSector = 32;
    JX_NO_UNROLL
    for (int at = Thread() * kSector; at < bytes; at += Threads() * kSector) {
      ptx::PrefetchToL1(static_cast<const std::byte*>(address) + at);
    }
  }
  static JX_DEVICE void PrefetchLine(const void* address) { ptx::PrefetchToL2(address); }

  static JX_DEVICE float Larger(float a, float b) { return fmaxf(a, b); }
  static JX_DEVICE float LargerOrNaN(float a, float b) { return ptx::MaxOrNaN(a, b); }
  static JX_DEVICE float Exp2(float x) { return ptx::Exp2Approximate(x); }
  static JX_DEVICE float Log2(float x) { return ptx::Log2Approximate(x); }
  static JX_DEVICE int BitWidth(uint32_t x) { return 32 - __clz(x); }
  static JX_DEVICE int BitWidth(uint64_t x) { return 64 - __clzll(x); }

  static JX_DEVICE uint32_t AtomicAdd(uint32_t* at, uint32_t value) { return atomicAdd(at, value); }
  static JX_DEVICE void AtomicMax(uint32_t* at, uint32_t value) { atomicMax(at, value); }

  static JX_DEVICE uint32_t Ballot(bool vote) { return __ballot_sync(~0u, vote); }
  static JX_DEVICE uint32_t WarpMax(uint32_t value) { return __reduce_max_sync(~0u, value); }
  static JX_DEVICE float WarpSum(float value) {
    return WarpReduce(value, [](float a, float b) { return a + b; });
  }

  static JX_DEVICE int NeighbourSum(int value, int lanes) {
    if (lanes > 1) value += ShuffleXor(value, 1);
    if (lanes > 2) value += ShuffleXor(value, 2);
    return value;
  }

  // Four neighbouring lanes share four chunks. Twice, a lane gives half of what it has to a
  // neighbour, and so each ends with one whole chunk.
  static JX_DEVICE void StoreChunkMaxima(const float (&quads)[4], float* to) {
    auto fold = [](float low, float high, int bit) {
      const float kept = Lane() & bit ? high : low, given = Lane() & bit ? low : high;
      return fmaxf(kept, ShuffleXor(given, bit));
    };
    to[Lane() % 4 * 8 + Lane() / 4] =
        fold(fold(quads[0], quads[1], 1), fold(quads[2], quads[3], 1), 2);
  }

  static JX_DEVICE logits::Key Best(logits::Key key) {
    __shared__ logits::Key bests[kLanes];
    key = logits::WarpBest<LogitsBlockOf>(key);
    if (Lane() == 0) bests[Thread() / kLanes] = key;
    Sync();
    key = Lane() * kLanes < Threads() ? bests[Lane()] : 0;
    Sync();
    return logits::WarpBest<LogitsBlockOf>(key);
  }

  template <class T>
  static JX_DEVICE logits::Prefix<T> PrefixSum(T value) {
    __shared__ T totals[kLanes];
    const int warp = Thread() / kLanes;
    const logits::Prefix<T> lanes = WarpPrefixSum(value);
    if (Lane() == 0) totals[warp] = lanes.total;
    Sync();
    const logits::Prefix<T> warps = WarpPrefixSum(Lane() * kLanes < Threads() ? totals[Lane()] : 0);
    Sync();
    return {__shfl_sync(~0u, warps.before, warp) + lanes.before, warps.total};
  }

 private:
  template <class T>
  static JX_DEVICE logits::Prefix<T> WarpPrefixSum(T total) {
    T before = 0;
    JX_UNROLL
    for (int mask = 1; mask < kLanes; mask *= 2) {
      const T other = ShuffleXor(total, mask);
      if (Lane() & mask) before += other;
      total += other;
    }
    return {before, total};
  }
};

using LogitsBlock = LogitsBlockOf<Block>;
static_assert(logits::LogitsBlockLike<LogitsBlock>);

}  // namespace jx::cuda
