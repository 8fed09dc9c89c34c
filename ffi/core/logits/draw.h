// Drawing a token: of those that the filters keep, the one with the best logit plus noise.
#pragma once

#include "core/logits/distribution.h"

namespace jx::logits {

// Draws from the first `count` tokens of the list.
template <LogitsBlockLike Block>
JX_DEVICE Key DrawFromList(const RowBlock<Block>& block, const Distribution& from, int count) {
  Key best = 0;  // A score and a place in the list.
  auto limit = [&](float mass) { return from.LimitOfList(mass); };
  ForEachKept(block, from, count, limit, [&](int i, const Item& item, float) {
    best = Max(best, KeyOf(from.Scaled(item.logit) + from.noise.Of<Block>(item.id()), i));
  });
  return block.scratch.items[IdOf(Block::Best(best))].key;
}

// Lists the chunks in which a token at or above `floor` may score `least`, in powers of 2.
template <LogitsBlockLike Block>
JX_DEVICE int ListContenders(const RowBlock<Block>& block, const Distribution& from, Key floor,
                             float least) {
  return ListChunks<Block, true>(block, floor, [&](const Strip& strip, int c) {
    return Noise::MayReach(strip.ceilings, c, strip.maxima.of[c] - from.whole.shift(),
                           from.exponent_scale, least);
  });
}

// Draws from a support that is known, and returns the token with its logit. `handicap(id, logits,
// scores)` may lower the scores of the four tokens from `id`. If it leaves none above -inf, the
// result is 0.
template <LogitsBlockLike Block, class Handicap>
JX_DEVICE Key DrawFromSupport(const RowBlock<Block>& block, const Distribution& from,
                              const Support& support, Handicap handicap) {
  Item* marks = block.scratch.marks;
  float least = kLn2 * (Block::Log2(support.mass) - 4);
  JX_NO_UNROLL
  for (int tries = 1; block.team.ok(); tries++) {
    Item own{};
    const int listed = ListContenders(block, from, support.floor, least * kLog2E);
    ForEachListedQuad(block, listed, [&](int id, const float (&logits)[4]) {
      float scores[4];
      from.noise.OfQuad<Block>(id, scores);
      JX_UNROLL
      for (int i = 0; i < 4; i++) scores[i] += from.Scaled(logits[i]);
      handicap(id, logits, scores);
      JX_UNROLL
      for (int i = 0; i < 4; i++) {
        const Key key = KeyOf(scores[i], id + i);
        const bool runs = scores[i] > -INFINITY && KeyOf(logits[i], id + i) >= support.floor;
        if (runs && key > own.key) own = {key, logits[i], 0};
      }
    });
    const Key first = Block::Best(own.key);
    if (first ? own.key == first : Block::Thread() == 0) marks[0] = own;
    Block::Sync();
    Item best = marks[0];
    Block::Sync();
    if (block.team.ranks() > 1) {
      block.team.Gather(best, marks);
      JX_NO_UNROLL
      for (int rank = 0; rank < block.team.ranks(); rank++) {
        if (marks[rank].key > best.key) best = marks[rank];
      }
      Block::Sync();
    }
    // Every token that could beat a score of `least` has been seen.
    if (best.key && ValueOf(best.key) >= least) return KeyOf(best.logit, best.id());
    if (least == -INFINITY) break;
    least = best.key ? ValueOf(best.key) : tries < 3 ? least - 3 : -INFINITY;
  }
  return 0;
}

inline constexpr int kRunners = 8;

// At most 2^field tokens are expected to score log2(mass) - field, and none with chance e^-2^field.
inline constexpr float kField = 3;

// Lists the best scores of at least `least`, in powers of 2, among the tokens at or above `floor`.
template <LogitsBlockLike Block>
JX_DEVICE int ListRunners(const RowBlock<Block>& block, const Distribution& from, Key floor,
                          float least) {
  const int listed = ListContenders(block, from, floor, least);
  auto scores = [&](int id, const float (&logits)[4], Key(&keys)[4]) {
    float noise[4];
    from.noise.OfQuad<Block>(id, noise);
    JX_UNROLL
    for (int i = 0; i < 4; i++) {
      const bool kept = KeyOf(logits[i], id + i) >= floor;
      keys[i] = kept ? KeyOf(from.Scaled(logits[i]) + noise[i], id + i) : 0;
    }
  };
  return ListBest(block, from.top_p < 1 ? kRunners : 1, FloorAt(least * kLn2), listed, scores);
}

// The first few runners that are ahead of every runner before them. The last may be repeated.
JX_DEVICE Floors Leaders(const Item* runners, int count) {
  Floors leaders;
  Key leader = 0;
  int at = 0;
  JX_UNROLL
  for (Key& next : leaders.of) {
    const Key last = leader;
    JX_NO_UNROLL
    for (; at < count && leader == last; at++) {
      leader = Max(leader, KeyOf(runners[at].logit, runners[at].id()));
    }
    next = leader;
  }
  return leaders;
}

// Draws from the whole row, without finding where the nucleus ends.
//
// The nucleus is a prefix of the sorted order, so its best score beats that of every token ahead
// of it: it is the first leader to have little enough mass ahead. If none of these has, the
// nucleus lies wholly ahead of the last, and the race is run again there.
//
// `find_leaders(floor, least)` is as `ListRunners` and `Leaders`, and gives 0 if nothing ran.
template <LogitsBlockLike Block, class FindLeaders, class MassFrom>
JX_DEVICE Key Race(const Team<Block>& team, const Distribution& from, Allowance allowance,
                   FindLeaders find_leaders, MassFrom mass_from) {
  const Key top = from.whole.key();
  Key floor = from.floor;
  const float limit = allowance.limit;
  float mass = allowance.mass;
  if (limit <= 1) return top;

  float field = kField;
  JX_NO_UNROLL
  while (team.ok()) {
    const Floors leaders = find_leaders(floor, Block::Log2(mass) - field);
    const Key first = leaders.of[0];
    if (!first) {
      field += kField;
      continue;
    }
    if (first == top || mass - from.Weight<Block>(ValueOf(first)) < limit) return first;
    const Masses ahead = mass_from(Floors{first + 1, leaders.of[1] + 1, leaders.of[2] + 1});
    Key winner = 0;
    JX_UNROLL
    for (int i = kFloors - 1; i >= 0; i--) winner = ahead.of[i] < limit ? leaders.of[i] : winner;
    if (winner) return winner;
    floor = leaders.of[kFloors - 1] + 1;
    mass = ahead.of[kFloors - 1];
  }
  return top;
}

template <LogitsBlockLike Block>
JX_DEVICE Key DrawByRace(const RowBlock<Block>& block, const Distribution& from) {
  return Race(
      block.team, from, AllowanceOfRow(block, from),
      [&](Key floor, float least) {
        return Leaders(block.scratch.items, ListRunners(block, from, floor, least));
      },
      [&](const Floors& floors) {
        return block.MassFrom(floors, from.whole.shift(), from.exponent_scale);
      });
}

}  // namespace jx::logits
