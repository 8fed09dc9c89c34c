// Putting a few keys in order, within a block.
#pragma once

#include "core/logits/row_block.h"

namespace jx::logits {

inline constexpr int kMostPlaced = 256;  // Comparing all pairs is quickest up to here.

// Calls `body(i, place)` on one thread for each i, with the number of keys greater than `key(i)`.
template <LogitsBlockLike Block, class Keys, class Body>
JX_DEVICE void ForEachPlace(int count, Keys key, Body body) {
  const int shift = (2 * count <= Block::Threads()) + (4 * count <= Block::Threads());
  const int sharers = 1 << shift;
  JX_NO_UNROLL
  for (int at = Block::Thread(); at - Block::Lane() < count << shift; at += Block::Threads()) {
    const int i = Min(at >> shift, count - 1);
    const auto own = key(i);
    int place = 0;
    JX_NO_UNROLL
    for (int first = at & (sharers - 1); first < count; first += 8 * sharers) {
      // This reads up to 31 keys past the last, and ignores them.
      JX_UNROLL
      for (int n = 0; n < 8; n++) {
        const int j = first + n * sharers;
        place += (j < count) & (key(j) > own);
      }
    }
    place = Block::NeighbourSum(place, sharers);
    if (at == i << shift) body(i, place);
  }
}

template <LogitsBlockLike Block>
JX_DEVICE void Sort(Item* items, int count) {
  if (count <= Min(Block::Threads(), kMostPlaced)) {
    Item own{};
    int own_place = -1;
    if (count > 16) {
      ForEachPlace<Block>(
          count, [&](int i) { return items[i].key; },
          [&](int i, int place) { own = items[i], own_place = place; });
    } else if (Block::Thread() < count) {
      own = items[Block::Thread()], own_place = 0;
      JX_UNROLL
      for (int i = 0; i < 16; i++) own_place += (i < count) & (items[i].key > own.key);
    }
    Block::Sync();
    if (own_place >= 0) items[own_place] = own;
    Block::Sync();
    return;
  }
  // A bitonic network in which every comparison points the same way, so it needs no padding.
  const int pairs = 1 << Block::BitWidth(count - 1u) >> 1;
  JX_NO_UNROLL
  for (int run = 1; run < count; run *= 2) {
    JX_NO_UNROLL
    for (int step = run; step; step /= 2) {
      JX_NO_UNROLL
      for (int pair = Block::Thread(); pair < pairs; pair += Block::Threads()) {
        const int i = 2 * pair - (pair & (step - 1)), j = i ^ (step == run ? 2 * run - 1 : step);
        if (j >= count || items[i].key > items[j].key) continue;
        const Item better = items[j];
        items[j] = items[i];
        items[i] = better;
      }
      Block::Sync();
    }
  }
}

}  // namespace jx::logits
