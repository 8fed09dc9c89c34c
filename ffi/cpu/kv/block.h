// The CPU's block for the KV kernels. core/kv/block.h explains each member.
#pragma once

#include "core/kv/block.h"
#include "core/kv/work.h"
#include "cpu/block.h"

namespace jx::cpu {

struct KvBlock : Block {
  static constexpr int kWindow = kv::kMaxEntries;

  template <class T>
  static T& Shared() {
    static thread_local T object;
    return object;
  }
  static int32_t AtomicIncrement(int32_t* counter) { return (*counter)++; }
  static void AtomicAdd(int32_t* counter, int32_t value) { *counter = uint32_t(*counter) + value; }
  static void AtomicMax(int32_t* at, int32_t value) { *at = Max(*at, value); }
  static void AtomicOr(int32_t* at, int32_t value) { *at |= value; }
  static int32_t AtomicCas(int32_t* at, int32_t expected, int32_t desired) {
    const int32_t held = *at;
    if (held == expected) *at = desired;
    return held;
  }
};

static_assert(kv::KvBlockLike<KvBlock>);

}  // namespace jx::cpu
