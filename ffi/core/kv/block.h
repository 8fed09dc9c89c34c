// What the KV kernels ask of a back end beyond `BlockLike`.
#pragma once

#include "core/block.h"

namespace jx::kv {

template <class B>
concept KvBlockLike = BlockLike<B> && requires(int32_t* at, int32_t expected, int32_t desired) {
  { +B::kWindow } -> std::same_as<int>;  // The most entries that one scan of a directory serves.
  // The block's one object of a plain type, in its quickest memory. It starts as anything.
  { B::template Shared<int32_t>() } -> std::same_as<int32_t&>;
  // These are atomic within the block. The first two return the old value.
  { B::AtomicIncrement(at) } -> std::same_as<int32_t>;
  { B::AtomicCas(at, expected, desired) } -> std::same_as<int32_t>;
  B::AtomicAdd(at, desired);  // It wraps round.
  B::AtomicMax(at, desired);
  B::AtomicOr(at, desired);
};

}  // namespace jx::kv
