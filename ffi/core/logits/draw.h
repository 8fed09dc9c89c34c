// Drawing a token: of those that the filters keep, the one with the best logit plus noise.
#pragma once

#include "core/logits/digest.h"
#include "core/logits/list.h"

namespace jx::logits {

// One row's distribution. Tokens are passed about as keys of their logit and id.
struct Distribution {
  Noise noise;
  LogitsSummary whole;
  float inverse_temperature, exponent_scale;
  float top_p;
  Key floor;  // From min-p, and from a top-k too long to list.

  JX_HOST_DEVICE float Scaled(float logit) const {
    return (fminf(logit, kLargest) - whole.shift()) * inverse_temperature;
  }
  template <LogitsBlockLike Block>
  JX_DEVICE float Weight(float logit) const {
    return Block::Exp2((fminf(logit, kLargest) - whole.shift()) * exponent_scale);
  }
  // Min-p. Beside a large shift the sum can round down to a logit that is well under the ratio.
  JX_HOST_DEVICE Key FloorOfRatio(float ratio, float temperature) const {
    const float log_ratio = logf(ratio);
    const float least = whole.shift() + UsableTemperature(temperature) * log_ratio;
    return FloorAt(least) + (Key(Scaled(least) < log_ratio - 0x1p-12f) << 32);
  }
  // A token stays if the mass ahead of it is under this.
  JX_HOST_DEVICE float Limit(float mass) const { return top_p < 1 ? top_p * mass : INFINITY; }
};

// Draws from the first `count` tokens of the list.
template <LogitsBlockLike Block>
JX_DEVICE Key DrawFromList(const RowBlock<Block>& block, const Distribution& from, int count) {
  const Item* items = block.scratch.items;
  const ThreadRange<Block> mine(count);
  float own = 0;
  JX_NO_UNROLL
  for (int i = mine.begin; i < mine.end; i++) {
    if (items[i].key >= from.floor) own += from.Weight<Block>(items[i].logit);
  }
  auto [ahead, total] = Block::PrefixSum(own);

  Key best = 0;  // A score and a place in the list.
  JX_NO_UNROLL
  for (int i = mine.begin; i < mine.end; i++) {
    const Item item = items[i];
    if (i > 0 && !(item.key >= from.floor && ahead < from.Limit(total))) break;
    best = Max(best, KeyOf(from.Scaled(item.logit) + from.noise.Of<Block>(item.id()), i));
    ahead += from.Weight<Block>(item.logit);
  }
  return items[IdOf(Block::Best(best))].key;
}

inline constexpr int kRunners = 8;

// Lists the best scores of at least `least`, in powers of 2, among the tokens at or above `floor`.
template <LogitsBlockLike Block>
JX_DEVICE int ListRunners(const RowBlock<Block>& block, const Distribution& from, Key floor,
                          float least) {
  const int listed = ListChunks<Block, true>(block, floor, [&](const Strip& strip, int c) {
    return Noise::MayReach(strip.ceilings, c, strip.maxima.of[c] - from.whole.shift(),
                           from.exponent_scale, least);
  });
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
template <LogitsBlockLike Block>
JX_DEVICE Key DrawByRace(const RowBlock<Block>& block, const Distribution& from) {
  const Key top = from.whole.key();
  auto mass_from = [&](const Floors& floors) {
    return block.MassFrom(floors, from.whole.shift(), from.exponent_scale);
  };
  Key floor = from.floor;
  float mass = from.whole.tempered_mass;
  if (floor > FloorAt(-INFINITY)) mass = mass_from({floor, floor, floor}).of[0];
  const float limit = from.Limit(mass);
  if (limit <= 1) return top;

  // At most 2^field tokens are expected to score log2(mass) - field, and none with chance
  // e^-2^field.
  float field = 3;
  JX_NO_UNROLL
  while (block.team.ok()) {
    const int count = ListRunners(block, from, floor, Block::Log2(mass) - field);
    if (count == 0) {
      field += 3;
      continue;
    }
    const Key first = KeyOf(block.scratch.items[0].logit, block.scratch.items[0].id());
    if (first == top || mass - from.Weight<Block>(ValueOf(first)) < limit) return first;
    const Floors leaders = Leaders(block.scratch.items, count);
    const Masses ahead = mass_from({first + 1, leaders.of[1] + 1, leaders.of[2] + 1});
    Key winner = 0;
    JX_UNROLL
    for (int i = kFloors - 1; i >= 0; i--) winner = ahead.of[i] < limit ? leaders.of[i] : winner;
    if (winner) return winner;
    floor = leaders.of[kFloors - 1] + 1;
    mass = ahead.of[kFloors - 1];
  }
  return top;
}

}  // namespace jx::logits
