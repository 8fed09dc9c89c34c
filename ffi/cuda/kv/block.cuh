// The GPU's block for the KV kernels. core/kv/block.h explains each member.
#pragma once

#include "core/kv/block.h"
#include "cuda/block.cuh"

namespace jx::cuda {

inline constexpr unsigned kKvThreads = 512;

struct KvBlock : Block {
  static constexpr int kWindow = 256;  // It takes 13 KiB of shared memory.

  template <class T>
  static JX_DEVICE T& Shared() {
    __shared__ T object;
    return object;
  }
  // After a loop that has split a warp, its shuffles take several times as long until a barrier.
  template <class T, class Combine>
  static JX_DEVICE T Reduce(T value, Combine combine) {
    Sync();
    return Block::Reduce(value, combine);
  }
  static JX_DEVICE int32_t AtomicIncrement(int32_t* counter) { return atomicAdd(counter, 1); }
  static JX_DEVICE void AtomicAdd(int32_t* counter, int32_t value) { atomicAdd(counter, value); }
  static JX_DEVICE void AtomicMax(int32_t* at, int32_t value) { atomicMax(at, value); }
  static JX_DEVICE void AtomicOr(int32_t* at, int32_t value) { atomicOr(at, value); }
  static JX_DEVICE int32_t AtomicCas(int32_t* at, int32_t expected, int32_t desired) {
    return atomicCAS(at, expected, desired);
  }
};

static_assert(kv::KvBlockLike<KvBlock>);

// For `kv::CopyDescriptor::Run`.
struct GlobalMemory {
  template <class Word>
  static JX_DEVICE Word Read(const std::byte* from) {
    __builtin_assume(__isGlobal(from));
    return *reinterpret_cast<const Word*>(from);
  }
  template <class Word>
  static JX_DEVICE void Write(std::byte* to, const Word& word) {
    __builtin_assume(__isGlobal(to));
    *reinterpret_cast<Word*>(to) = word;
  }
};

}  // namespace jx::cuda
