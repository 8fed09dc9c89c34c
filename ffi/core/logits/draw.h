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

// Lists the chunks in which a token at or above `threshold` may score `least`, in powers of 2.
template <LogitsBlockLike Block>
JX_DEVICE int ListContenders(const RowBlock<Block>& block, const Distribution& from, Key threshold,
                             float least) {
  return ListChunks<Block, true>(block, threshold, [&](const Strip& strip, int c) {
    return Noise::MayReach(strip.noise_bounds, c, strip.maxima.of[c] - from.whole.shift(),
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
    const int listed = ListContenders(block, from, support.threshold, least * kLog2E);
    ForEachListedQuad(block, listed, [&](int id, const float (&logits)[4]) {
      float scores[4];
      from.noise.OfQuad<Block>(id, scores);
      JX_UNROLL
      for (int i = 0; i < 4; i++) scores[i] += from.Scaled(logits[i]);
      handicap(id, logits, scores);
      JX_UNROLL
      for (int i = 0; i < 4; i++) {
        const Key key = KeyOf(scores[i], id + i);
        const bool runs = scores[i] > -INFINITY && KeyOf(logits[i], id + i) >= support.threshold;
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

inline constexpr int kCandidates = 8;

// At most 2^field tokens are expected to score log2(mass) - field, and none with chance e^-2^field.
inline constexpr float kField = 3;

// Lists the best scores of at least `least`, in powers of 2, among the tokens at or above
// `threshold`.
template <LogitsBlockLike Block>
JX_DEVICE int ListCandidates(const RowBlock<Block>& block, const Distribution& from, Key threshold,
                             float least) {
  const int listed = ListContenders(block, from, threshold, least);
  auto scores = [&](int id, const float (&logits)[4], Key(&keys)[4]) {
    float noise[4];
    from.noise.OfQuad<Block>(id, noise);
    JX_UNROLL
    for (int i = 0; i < 4; i++) {
      const bool kept = KeyOf(logits[i], id + i) >= threshold;
      keys[i] = kept ? KeyOf(from.Scaled(logits[i]) + noise[i], id + i) : 0;
    }
  };
  return ListBest(block, from.top_p < 1 ? kCandidates : 1, ThresholdAt(least * kLn2), listed,
                  scores);
}

// The first few candidates that are ahead of every candidate before them. The last may be repeated.
JX_DEVICE Thresholds Leaders(const Item* candidates, int count) {
  Thresholds leaders;
  Key leader = 0;
  int at = 0;
  JX_UNROLL
  for (Key& next : leaders.of) {
    const Key last = leader;
    JX_NO_UNROLL
    for (; at < count && leader == last; at++) {
      leader = Max(leader, KeyOf(candidates[at].logit, candidates[at].id()));
    }
    next = leader;
  }
  return leaders;
}

// Top-p by rejection sampling. It draws from the whole row, without finding where the nucleus ends.
//
// The nucleus is a prefix of the sorted order, so its best score beats that of every token ahead
// of it: it is the first leader to have little enough mass ahead. If none of these has, the
// nucleus lies wholly ahead of the last, and the Gumbel-max round is run again there.
//
// `find_leaders(threshold, least)` is as `ListCandidates` and `Leaders`, and gives 0 if nothing
// ran.
template <LogitsBlockLike Block, class FindLeaders, class MassFrom>
JX_DEVICE Key RejectionSample(const Team<Block>& team, const Distribution& from,
                              Allowance allowance, FindLeaders find_leaders, MassFrom mass_from) {
  const Key top = from.whole.key();
  Key threshold = from.threshold;
  const float limit = allowance.limit;
  float mass = allowance.mass;
  if (limit <= 1) return top;

  float field = kField;
  JX_NO_UNROLL
  while (team.ok()) {
    const Thresholds leaders = find_leaders(threshold, Block::Log2(mass) - field);
    const Key first = leaders.of[0];
    if (!first) {
      field += kField;
      continue;
    }
    if (first == top || mass - from.Weight<Block>(ValueOf(first)) < limit) return first;
    const Masses ahead = mass_from(Thresholds{first + 1, leaders.of[1] + 1, leaders.of[2] + 1});
    Key winner = 0;
    JX_UNROLL
    for (int i = kThresholds - 1; i >= 0; i--)
      winner = ahead.of[i] < limit ? leaders.of[i] : winner;
    if (winner) return winner;
    threshold = leaders.of[kThresholds - 1] + 1;
    mass = ahead.of[kThresholds - 1];
  }
  return top;
}

template <LogitsBlockLike Block>
JX_DEVICE Key DrawByRejection(const RowBlock<Block>& block, const Distribution& from) {
  return RejectionSample(
      block.team, from, AllowanceOfRow(block, from),
      [&](Key threshold, float least) {
        return Leaders(block.scratch.items, ListCandidates(block, from, threshold, least));
      },
      [&](const Thresholds& thresholds) {
        return block.MassFrom(thresholds, from.whole.shift(), from.exponent_scale);
      });
}

}  // namespace jx::logits
