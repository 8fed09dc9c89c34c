// The k best logits of a row: first a threshold that few more than k tokens reach, from the tile
// statistics.
#pragma once

#include "core/logits/list.h"

namespace jx::logits {

// A threshold that k tokens reach, or the lowest of all, in one pass. The strips are dealt into
// about 2k buckets, and each bucket vouches for its best token.
template <LogitsBlockLike Block>
JX_DEVICE Key ThresholdOfBuckets(const RowBlock<Block>& block, int k) {
  // A key in one word, rounded down: the value's high bits, then the strip, earliest first.
  constexpr uint32_t kFarStrip = (1 << 13) - 1;
  const int count = Max(32, 1 << Block::BitWidth(2 * k - 1u));
  uint32_t *buckets = block.scratch.bins, &chosen = buckets[kBins - 1];
  JX_NO_UNROLL
  for (int i = Block::Thread(); i < count; i += Block::Threads()) buckets[i] = 0;
  if (Block::Thread() == 0) chosen = 0;
  Block::Sync();
  ForEachStrip<Block>(block.row, [&](const Strip& strip) {
    const float* four = strip.maxima.of;
    const float top =
        Block::Larger(Block::Larger(four[0], four[1]), Block::Larger(four[2], four[3]));
    const uint32_t word = (Ordered(top) | kFarStrip) - Min<uint32_t>(strip.index, kFarStrip);
    Block::AtomicMax(&buckets[strip.index & (count - 1)], word);
  });
  Block::Sync();
  ForEachPlace<Block>(
      count, [&](int i) { return buckets[i]; },
      [&](int i, int place) {
        if (place == k - 1) Block::AtomicMax(&chosen, buckets[i]);
      });
  Block::Sync();
  const uint32_t value = chosen & ~kFarStrip, strip = ~chosen & kFarStrip;
  Block::Sync();
  // What lies outside the shard reads as -inf, and vouches for nothing.
  if (value <= Ordered(-INFINITY)) return ThresholdAt(-INFINITY);
  const int last_id =
      strip == kFarStrip ? kLastId : block.row.shard.origin + (strip + 1) * kStrip - 1;
  return KeyOf(FromOrdered(value), last_id);
}

// A closer threshold, in as many passes as it takes. Each chunk vouches for one token at its
// maximum and its last id.
template <LogitsBlockLike Block>
JX_DEVICE Key ThresholdOfChunks(const RowBlock<Block>& block, int k, Key threshold, Key top) {
  const Shard& shard = block.row.shard;
  return Select(block, k, 32 + k / 4, threshold, top, false, [&](Key low, auto count) {
    ForEachStrip<Block>(block.row, [&](const Strip& strip) {
      JX_UNROLL
      for (int c = 0; c < 4; c++) {
        const int id = strip.id + c * kChunk;
        if (strip.maxima.of[c] >= ValueOf(low) && id + kChunk > shard.first && id < shard.end) {
          count(KeyOf(strip.maxima.of[c], id + kChunk - 1));
        }
      }
    });
  });
}

// Lists the k best logits of a row that has no NaN. The group has not failed.
template <LogitsBlockLike Block>
JX_DEVICE int ListTop(const RowBlock<Block>& block, int k, Key top) {
  bool rough = 2 * k <= kMostPlaced;
  Key threshold = rough ? ThresholdOfBuckets(block, k) : ThresholdAt(-INFINITY);
  int listed;
  JX_NO_UNROLL
  for (;; rough = false) {
    if (!rough) threshold = ThresholdOfChunks(block, k, threshold, top);
    listed = ListChunks<Block, false>(block, threshold, [](const Strip&, int) { return true; });
    if (!rough || listed <= kMostPlaced) break;
  }
  return ListBest(block, k, threshold, listed, [](int id, const float (&logits)[4], Key(&keys)[4]) {
    JX_UNROLL
    for (int i = 0; i < 4; i++) keys[i] = KeyOf(logits[i], id + i);
  });
}

}  // namespace jx::logits
