// How shared kernel code runs on a GPU. Blocks are one-dimensional, and whole warps.
#pragma once

#include "cuda/ptx.cuh"

namespace jx::cuda {

struct Block {
  static constexpr int kLanes = 32;
  static constexpr uint32_t kSpins = 1024;  // Between two looks at the clock.

  static JX_DEVICE int Thread() { return threadIdx.x; }
  static JX_DEVICE int Threads() { return blockDim.x; }
  static JX_DEVICE int Index() { return blockIdx.x; }
  static JX_DEVICE int Count() { return gridDim.x; }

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

  // Every thread gets the result, with the same bits if `combine` is commutative.
  template <class T, class Combine>
  static JX_DEVICE T WarpReduce(T value, Combine combine) {
    JX_UNROLL
    for (int mask = kLanes / 2; mask; mask /= 2) value = combine(value, ShuffleXor(value, mask));
    return value;
  }

  // The same over the block. It is a barrier, and may be called back to back.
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

  // Global memory that other ranks or the host may touch, at system scope.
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
  // Keeps the compiler from working the address out again at each use.
  template <class T>
  static JX_DEVICE T* Opaque(T* address) {
    return ptx::Opaque(address);
  }
  // A value from some time since the launch began. A multiprocessor's warps share one fetch.
  template <class T>
  static JX_DEVICE T LoadSinceLaunch(const T* from) {
    return __ldca(from);
  }
  static JX_DEVICE void AddRelaxed(uint64_t* to, uint64_t value) {
    ptx::AddRelaxedDevice(to, value);
  }
  template <class T>
  static JX_DEVICE T LoadAcquire(const T* from) {
    return ptx::LoadAcquireSystem(from);
  }
  template <class T>
  static JX_DEVICE void StoreRelease(T* to, T value) {
    ptx::StoreReleaseSystem(to, value);
  }
  template <class T>
  static JX_DEVICE bool CompareAndSwap(T* at, T expected, T desired) {
    return ptx::CompareAndSwapAcqRelSystem(at, expected, desired) == expected;
  }
  static JX_DEVICE void Fence() { ptx::FenceSequentialSystem(); }

  static JX_DEVICE uint64_t Now() { return ptx::Nanoseconds(); }

  // One turn of a wait. False when it is time to look at the clock.
  static JX_DEVICE bool Spin(uint32_t spins) { return spins % kSpins != 0; }
};

}  // namespace jx::cuda
