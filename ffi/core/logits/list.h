// The best few tokens of a row, by logit or by noisy score, as a sorted list in `scratch.items`.
//
// Each rank rules out most chunks from their maxima, reads the rest, and sorts what it finds. The
// ranks then all-gather their lists.
#pragma once

#include "core/logits/select.h"
#include "core/logits/sort.h"

namespace jx::logits {

// Runs `fill(next)`, where `next()` hands out places from `start` on. Returns the first place left.
template <LogitsBlockLike Block, class Memory, class Fill>
JX_DEVICE int Append(Memory& scratch, int start, Fill fill) {
  if (Block::Thread() == 0) scratch.count = start;
  Block::Sync();
  fill([&] { return int(Block::AtomicAdd(&scratch.count, 1)); });
  Block::Sync();
  const int end = scratch.count;
  Block::Sync();
  return end;
}

// Replaces this rank's sorted list with the best k of all ranks' lists. Returns their number.
template <LogitsBlockLike Block>
JX_DEVICE int MergeLists(const RowBlock<Block>& block, int count, int k) {
  Team<Block>& team = block.team;
  Item* items = block.scratch.items;
  if (team.ranks() == 1) return count;
  // If every rank has its share of k tokens above a threshold, those under it need no sorting.
  Key threshold = 1;
  if (team.ranks() * k > kMostPlaced) {
    const int share = CeilDiv(k, team.ranks());
    team.Gather(share <= count ? items[share - 1] : Item{threshold}, block.scratch.marks);
    threshold = ~Key(0);
    JX_NO_UNROLL
    for (int rank = 0; rank < team.ranks(); rank++) {
      threshold = Min(threshold, block.scratch.marks[rank].key);
    }
  }
  team.Send(k, [&](int i) { return i < count ? BitCast<Vector>(items[i]) : Vector{}; });
  const int batch = kItems / k - 1;
  JX_NO_UNROLL
  for (int from = 0; from < team.ranks(); from += batch) {
    count = Append<Block>(block.scratch, count, [&](auto next) {
      JX_NO_UNROLL
      for (int at = Block::Thread(); at < Min(batch, team.ranks() - from) * k;
           at += Block::Threads()) {
        if (from + at / k == team.me()) continue;
        const Item item = BitCast<Item>(team.Receive(from + at / k, at % k));
        if (item.key >= threshold) items[next()] = item;
      }
    });
    if (!team.AwaitHandshake()) return 0;
    Sort<Block>(items, count);
    count = Min(count, k);
  }
  return count;
}

// Lists the chunks with a token at or above `threshold` for which `wanted(strip, c)`, as far as
// there is room. Returns their number.
template <LogitsBlockLike Block, bool kNoisy, class Wanted>
JX_DEVICE int ListChunks(const RowBlock<Block>& block, Key threshold, Wanted wanted) {
  const ThresholdTest bar = ThresholdTest::Of(threshold);
  return Append<Block>(block.scratch, 0, [&](auto next) {
    auto choose = [&](const Strip& strip) {
      uint32_t chosen = 0;
      JX_UNROLL
      for (int c = 0; c < 4; c++) {
        if ((strip.maxima.of[c] >= bar.Least(strip.id)) & wanted(strip, c)) chosen |= 1 << c;
      }
      return chosen;
    };
    ForChosenChunks<Block, kNoisy>(block.row, choose, [&](int id) {
      if (const int at = next(); at < kListedChunks) block.scratch.chunks[at] = id;
    });
  });
}

// Calls `body(id, logits)` for each four tokens of the `listed` chunks, or of all chunks if there
// was no room to list them.
template <LogitsBlockLike Block, class Body>
JX_DEVICE void ForEachListedQuad(const RowBlock<Block>& block, int listed, Body body) {
  const Row& row = block.row;
  const bool all = listed > kListedChunks;
  const int quads = (all ? row.shard.tiles * kChunksPerTile : listed) * (kChunk / 4);
  JX_NO_UNROLL
  for (int quad = Block::Thread(); quad < quads; quad += Block::Threads()) {
    const int id =
        all ? row.shard.origin + 4 * quad : block.scratch.chunks[quad / 4] + quad % 4 * 4;
    float logits[4];
    row.Load<Block>(id, 0, logits);
    body(id, logits);
  }
}

// Lists the best k tokens of the row whose keys are at or above `threshold`, and returns their
// number. They lie in the `listed` chunks. `keys(id, logits, keys)` makes the keys of the four
// tokens from `id`, or 0 for one that is out.
template <LogitsBlockLike Block, class Keys>
JX_DEVICE int ListBest(const RowBlock<Block>& block, int k, Key threshold, int listed, Keys keys) {
  const Row& row = block.row;
  Scratch& scratch = block.scratch;
  auto for_each_item = [&](auto body) {
    ForEachListedQuad(block, listed, [&](int id, const float (&logits)[4]) {
      Key found[4];
      keys(id, logits, found);
      uint32_t chosen = 0;
      JX_UNROLL
      for (int i = 0; i < 4; i++) chosen |= (found[i] >= threshold && row.Holds(id + i)) << i;
      JX_NO_UNROLL
      while (chosen) {
        const int i = Block::BitWidth(chosen) - 1;
        body(Item{Pick(found, i), Pick(logits, i), 0});
        chosen ^= 1 << i;
      }
    });
  };

  // Ties, or good tokens side by side, can give more than are worth sorting. Once is then enough.
  const int plenty = Max(kMostPlaced, 2 * k);
  int count;
  JX_NO_UNROLL
  while (true) {
    count = Append<Block>(scratch, 0, [&](auto next) {
      for_each_item([&](const Item& item) {
        if (const int at = next(); at < kItems) scratch.items[at] = item;
      });
    });
    if (count <= plenty) break;
    threshold =
        Select(block, k, plenty - k, threshold, KeyOf(INFINITY, 0), false,
               [&](Key, auto add) { for_each_item([&](const Item& item) { add(item.key); }); });
  }
  Sort<Block>(scratch.items, count);
  return MergeLists(block, Min(count, k), k);
}

}  // namespace jx::logits
