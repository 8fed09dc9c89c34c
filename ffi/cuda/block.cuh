// A GPU's block: one-dimensional, and whole warps. core/block.h explains each member.
#pragma once

#include <cuda_fp8.h>

#include <type_traits>

#include "core/block.h"
#include "cuda/number.cuh"
#include "cuda/ptx.cuh"

namespace jx::cuda {

// A type of T's size that CUDA's cache hints take.
template <class T>
using Builtin = std::conditional_t<sizeof(T) == sizeof(uint4), uint4,
                                   std::conditional_t<sizeof(T) == sizeof(uint2), uint2, T>>;

struct Block {
  static constexpr int kLanes = 32;
  static constexpr uint32_t kSpins = 1024;

  static JX_DEVICE int Thread() { return threadIdx.x; }
  static JX_DEVICE int Threads() { return blockDim.x; }
  static JX_DEVICE int Index() { return blockIdx.x; }
  static JX_DEVICE int Count() { return gridDim.x; }
  static JX_DEVICE int Lane() { return threadIdx.x % kLanes; }
  static JX_DEVICE int Warp() { return threadIdx.x / kLanes; }

  static JX_DEVICE void Sync() { __syncthreads(); }
  static JX_DEVICE bool All(bool vote) { return __syncthreads_and(vote); }

  // T is any plain struct of whole words.
  template <class T>
  static JX_DEVICE T ShuffleXor(const T& value, int mask) {
    struct Words {
      uint32_t words[sizeof(T) / 4];
    } parts = BitCast<Words>(value);
    JX_UNROLL
    for (uint32_t& word : parts.words) word = __shfl_xor_sync(~0u, word, mask);
    return BitCast<T>(parts);
  }

  template <class T, class Combine>
  static JX_DEVICE T WarpReduce(T value, Combine combine) {
    JX_UNROLL
    for (int mask = kLanes / 2; mask; mask /= 2) value = combine(value, ShuffleXor(value, mask));
    return value;
  }

  template <class T, class Combine>
  static JX_DEVICE T Reduce(T value, Combine combine) {
    __shared__ T partials[kLanes];
    const int lane = Thread() % kLanes, warps = Threads() / kLanes;
    value = WarpReduce(value, combine);
    if (lane == 0) partials[Thread() / kLanes] = value;
    Sync();
    value = partials[Min(lane, warps - 1)];
    JX_UNROLL
    for (int mask = kLanes / 2; mask; mask /= 2) {
      T other = ShuffleXor(value, mask);
      if (lane + mask < warps && lane < mask) value = combine(value, other);
    }
    // Lane 0 has the whole result. Reading lane ^ lane hands it to the rest.
    value = ShuffleXor(value, lane);
    Sync();
    return value;
  }

  template <class T>
  static JX_DEVICE T Load(const T* from) {
    return ptx::LoadRelaxedSystem(from);
  }
  template <class T>
  static JX_DEVICE void Store(T* to, const T& value) {
    ptx::StoreRelaxedSystem(to, value);
  }
  // These two make no branch, so the compiler can work out their addresses early.
  static JX_DEVICE void LoadIf(bool wanted, const Vector* from, Vector& value) {
    ptx::LoadRelaxedSystemIf(wanted, from, value);
  }
  static JX_DEVICE void StoreIf(bool wanted, Vector* to, const Vector& value) {
    ptx::StoreRelaxedSystemIf(wanted, to, value);
  }
  static JX_DEVICE uint32_t LoadAcquire(const uint32_t* from) {
    return ptx::LoadAcquireSystem(from);
  }
  static JX_DEVICE void StoreRelease(uint32_t* to, uint32_t value) {
    ptx::StoreReleaseSystem(to, value);
  }
  static JX_DEVICE bool CompareAndSwap(uint32_t* at, uint32_t expected, uint32_t desired) {
    return ptx::CompareAndSwapAcqRelSystem(at, expected, desired) == expected;
  }
  static JX_DEVICE void Fence() { ptx::FenceSequentialSystem(); }
  static JX_DEVICE void AddRelaxed(uint64_t* to, uint64_t value) {
    ptx::AddRelaxedDevice(to, value);
  }
  // An SM's warps share one fetch.
  template <class T>
  static JX_DEVICE T LoadSinceLaunch(const T* from) {
    return __ldca(from);
  }

  template <class T>
  static JX_DEVICE T LoadOnce(const T* from) {
    return BitCast<T>(__ldcs(reinterpret_cast<const Builtin<T>*>(from)));
  }
  template <class T>
  static JX_DEVICE void StoreOnce(T* to, const T& value) {
    __stcs(reinterpret_cast<Builtin<T>*>(to), BitCast<Builtin<T>>(value));
  }
  template <class T>
  static JX_DEVICE T* Opaque(T* address) {
    return ptx::Opaque(address);
  }

  static JX_DEVICE uint64_t Now() { return ptx::Nanoseconds(); }
  static JX_DEVICE bool Spin(uint32_t spins) { return spins % kSpins != 0; }
  static constexpr bool kWaitsWhole = false;
  static JX_DEVICE bool AllHere(bool vote) { return vote; }

  template <class Format>
  using Number = cuda::Number<Format>;
  static JX_DEVICE uint32_t ToE4m3(float first, float second) {
    return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
  }
  static JX_DEVICE float MultiplyAdd(float a, float b, float c) { return fmaf(a, b, c); }
  static JX_DEVICE float InverseSqrt(float x) { return rsqrtf(x); }
  static JX_DEVICE float OverOnePlusExp(float x, float y) { return __fdividef(x, 1 + __expf(y)); }
};

static_assert(BlockLike<Block>);

// A warp that is split by a wait stays so until a barrier of the block, and its shuffles are then
// several times as slow. These warps leave a short wait together.
struct WholeWarps : Block {
  static constexpr bool kWaitsWhole = true;
  static JX_DEVICE bool AllHere(bool vote) { return __all_sync(__activemask(), vote); }
};

}  // namespace jx::cuda
