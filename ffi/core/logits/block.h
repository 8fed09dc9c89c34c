// What the logits kernels ask of a back end beyond `BlockLike`.
#pragma once

#include "core/block.h"
#include "core/logits/order.h"

namespace jx::logits {

// A thread's part of a prefix sum over its block.
template <class T>
struct Prefix {
  T before, total;
};

template <class B>
concept LogitsBlockLike = BlockLike<B> && requires(void* address, int n, float x, uint32_t word,
                                                   Key key, const float (&quads)[4]) {
  { B::Lane() } -> std::same_as<int>;  // This thread's index in its warp.
  B::AwaitStats();                     // Returns once all that the first launch wrote can be read.
  B::Prefetch(address, n);             // The block will soon read these n bytes.
  B::PrefetchLine(address);            // This thread's warp will, but from farther off.

  { B::Larger(x, x) } -> std::same_as<float>;       // If either is NaN, it may give either.
  { B::LargerOrNaN(x, x) } -> std::same_as<float>;  // Then this gives a positive NaN.
  { B::Exp2(x) } -> std::same_as<float>;            // Approximate. Subnormals may count as zero.
  { B::Log2(x) } -> std::same_as<float>;            // Likewise.
  { B::BitWidth(word) } -> std::same_as<int>;       // As std::bit_width,
  { B::BitWidth(key) } -> std::same_as<int>;        // for both widths.

  // On the block's shared memory. The first returns the old value.
  { B::AtomicAdd(&word, word) } -> std::same_as<uint32_t>;
  B::AtomicMax(&word, word);

  // Over the warp.
  { B::Ballot(true) } -> std::same_as<uint32_t>;  // A bit for each lane's vote.
  { B::WarpMax(word) } -> std::same_as<uint32_t>;
  { B::WarpSum(x) } -> std::same_as<float>;
  // Over each 1, 2 or 4 neighbouring lanes, as the second argument says.
  { B::NeighbourSum(n, n) } -> std::same_as<int>;
  // Stores the maxima of a tile's chunks, from those of each four logits that a lane holds.
  B::StoreChunkMaxima(quads, &x);

  // Over the block. Each is a barrier, and may be called back to back.
  { B::Best(key) } -> std::same_as<Key>;
  { B::PrefixSum(x) } -> std::same_as<Prefix<float>>;
  { B::PrefixSum(word) } -> std::same_as<Prefix<uint32_t>>;
};

template <LogitsBlockLike Block>
JX_DEVICE Key WarpBest(Key key) {
  const uint32_t value = Block::WarpMax(key >> 32);
  return Key(value) << 32 | Block::WarpMax(key >> 32 == value ? uint32_t(key) : 0);
}

}  // namespace jx::logits
