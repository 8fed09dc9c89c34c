// Finding the k-th key without sorting: each pass counts into 1,024 bins and keeps one of them.
#pragma once

#include "core/logits/row_block.h"

namespace jx::logits {

// Thread t's share of `count` things, in one stretch, as a prefix sum needs.
template <LogitsBlockLike Block>
struct ThreadRange {
  int begin, end;

  JX_DEVICE explicit ThreadRange(int count) {
    const int each = CeilDiv(count, Block::Threads());
    begin = Min(count, Block::Thread() * each);
    end = Min(count, begin + each);
  }
};

inline constexpr int kBinsLength = kBins / 4;  // In vectors.

template <LogitsBlockLike Block>
JX_DEVICE void SumBinsOverTeam(const RowBlock<Block>& block) {
  Team<Block>& team = block.team;
  uint32_t* bins = block.scratch.bins;
  team.Send(kBinsLength, [&](int i) { return reinterpret_cast<const Vector*>(bins)[i]; });
  Block::Sync();
  JX_NO_UNROLL
  for (int at = Block::Thread(); at < team.members() * kBinsLength; at += Block::Threads()) {
    const int member = at / kBinsLength, i = at % kBinsLength;
    if (member == team.me()) continue;
    const Vector counts = team.Receive(member, i);
    JX_UNROLL
    for (int j = 0; j < 4; j++) Block::AtomicAdd(&bins[4 * i + j], counts.words[j]);
  }
  team.AwaitHandshake();
}

// Has `fill()` add to empty bins, those of the whole team if `shared`. Then finds the bin in which
// their running sum reaches k, and leaves it in `scratch`. False if there is none.
template <LogitsBlockLike Block, class Fill>
JX_DEVICE bool FindBin(const RowBlock<Block>& block, uint32_t k, bool shared, Fill fill) {
  Scratch& scratch = block.scratch;
  const ThreadRange<Block> mine(kBins);
  JX_NO_UNROLL
  for (int bin = mine.begin; bin < mine.end; bin++) scratch.bins[bin] = 0;
  Block::Sync();
  fill();
  Block::Sync();
  if (shared) SumBinsOverTeam(block);
  if (!block.team.ok()) return false;

  uint32_t own = 0;
  JX_NO_UNROLL
  for (int bin = mine.begin; bin < mine.end; bin++) own += scratch.bins[bin];
  auto [before, total] = Block::PrefixSum(own);
  if (total < k) return false;
  JX_NO_UNROLL
  for (int bin = mine.begin; bin < mine.end; bin++) {
    const uint32_t through = before + scratch.bins[bin];
    if (before < k && through >= k) {
      scratch.bin = bin;
      scratch.before = before;
      scratch.through = through;
    }
    before = through;
  }
  Block::Sync();
  return true;
}

// As the `slack` of `Select`, it asks for the k-th key itself: k + slack wraps round to k - 1.
inline constexpr uint32_t kExactKey = ~0u;

// A threshold with from k to k + `slack` keys at or above it, or `low` if that has fewer than k.
// `keys(threshold, count)` calls `count(key)` once for each key at or above `threshold`, and may
// for others. Keys are distinct, and none is above `high`. With `all_ranks`, every rank's keys
// count.
template <LogitsBlockLike Block, class Keys>
JX_DEVICE Key Select(const RowBlock<Block>& block, uint32_t k, uint32_t slack, Key low, Key high,
                     bool all_ranks, Keys keys) {
  Scratch& scratch = block.scratch;
  JX_NO_UNROLL
  while (low < high && block.team.ok()) {
    const Key range = high - low;
    const int shift = Max(0, Block::BitWidth(range) - 10);
    auto fill = [&] {
      keys(low, [&](Key key) {
        if (high - key <= range) Block::AtomicAdd(&scratch.bins[(high - key) >> shift], 1);
      });
    };
    if (!FindBin(block, k, all_ranks && block.team.ranks() > 1, fill)) break;
    high -= Key(scratch.bin) << shift;
    low = high - Min(high - low, (Key(1) << shift) - 1);
    if (scratch.through <= k + slack) break;
    k -= scratch.before;
  }
  return low;
}

// The threshold of exactly the best k tokens of the whole row, unless `threshold` is higher.
template <LogitsBlockLike Block>
JX_DEVICE Key ThresholdOfBest(const RowBlock<Block>& block, int k, Key threshold, Key top) {
  return Select(block, k, 0, threshold, top, true, [&](Key low, auto count) {
    ForEachTile<Block>(block.row, low, 0, 1, [&](const Tile<Block>& tile) {
      JX_UNROLL
      for (int i = 0; i < tile.kSize; i++) {
        // What lies outside the shard reads as -inf, and no token at -inf can be drawn.
        if (tile.logits[i] != -INFINITY) count(KeyOf(tile.logits[i], tile.id(i)));
      }
    });
  });
}

}  // namespace jx::logits
