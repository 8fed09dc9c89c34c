// What the filters leave of a row. Each keeps a prefix of the sorted order, so the orders differ
// only in the mass of which top-p takes its share. Masses count the row's best token as 1.
#pragma once

#include "core/logits/filters.h"
#include "core/logits/list.h"

namespace jx::logits {

// Tokens are passed about as keys of their logit and id.
struct Distribution {
  Noise noise;
  LogitsSummary whole;
  float inverse_temperature, exponent_scale;
  float top_p;
  bool joint;
  Key threshold;  // From min-p, and from a top-k too long to list.
  Key base;       // The same from those of the two that come before top-p.

  // It lacks `whole` and the thresholds.
  static JX_HOST_DEVICE Distribution Of(const RowFilters& filters, const Noise& noise) {
    return {noise,
            {},
            1 / UsableTemperature(filters.temperature),
            ExponentScale(filters.temperature),
            filters.top_p,
            filters.order == Order::kJoint};
  }

  template <LogitsBlockLike Block>
  JX_DEVICE void FindThresholds(const RowBlock<Block>& block, const RowFilters& filters) {
    const Key lowest = ThresholdAt(-INFINITY);
    threshold =
        filters.min_p > 0 ? ThresholdOfRatio(fminf(filters.min_p, 1), filters.temperature) : lowest;
    base = filters.order == Order::kMinPLast ? lowest : threshold;
    if (filters.k > kLongestList) base = ThresholdOfBest(block, filters.k, base, whole.key());
    threshold = Max(threshold, base);
    if (joint) base = lowest;
  }

  JX_HOST_DEVICE float Scaled(float logit) const {
    return (fminf(logit, kLargest) - whole.shift()) * inverse_temperature;
  }
  JX_HOST_DEVICE float Exponent(float logit) const {
    return (fminf(logit, kLargest) - whole.shift()) * exponent_scale;
  }
  template <LogitsBlockLike Block>
  JX_DEVICE float Weight(float logit) const {
    return Block::Exp2(Exponent(logit));
  }
  // Min-p. Beside a large shift the sum can round down to a logit that is well under the ratio.
  JX_HOST_DEVICE Key ThresholdOfRatio(float ratio, float temperature) const {
    const float log_ratio = logf(ratio);
    const float least = whole.shift() + UsableTemperature(temperature) * log_ratio;
    return ThresholdAt(least) + (Key(Scaled(least) < log_ratio - 0x1p-12f) << 32);
  }
  // A token stays if the mass ahead of it is under this.
  JX_HOST_DEVICE float Limit(float mass) const { return top_p < 1 ? top_p * mass : INFINITY; }
  JX_HOST_DEVICE float LimitOfList(float mass) const {
    return Limit(joint ? whole.tempered_mass : mass);
  }
};

// Exactly the tokens that can be drawn.
struct Support {
  Key threshold;
  float mass;
};

// The k of a top-k that is short enough to list, or 0.
JX_HOST_DEVICE int ListedK(const RowFilters& filters) {
  return filters.temperature > 0 && filters.k <= kLongestList ? filters.k : 0;
}

// Calls `body(i, item, ahead)` for those of the list's first `count` tokens that stay, and always
// for the first. `ahead` is the mass before it. `limit(mass)` gets the mass of those at
// or above the base.
template <LogitsBlockLike Block, class LimitOf, class Body>
JX_DEVICE void ForEachKept(const RowBlock<Block>& block, const Distribution& from, int count,
                           LimitOf limit, Body body) {
  const Item* items = block.scratch.items;
  const ThreadRange<Block> mine(count);
  float own = 0;
  JX_NO_UNROLL
  for (int i = mine.begin; i < mine.end; i++) {
    if (items[i].key >= from.base) own += from.Weight<Block>(items[i].logit);
  }
  auto [ahead, total] = Block::PrefixSum(own);
  JX_NO_UNROLL
  for (int i = mine.begin; i < mine.end; i++) {
    const Item item = items[i];
    if (i > 0 && !(item.key >= from.threshold && ahead < limit(total))) break;
    body(i, item, ahead);
    ahead += from.Weight<Block>(item.logit);
  }
}

// For a row with no listed top-k: the mass at or above its threshold, and top-p's limit.
struct Allowance {
  float mass, limit;
};

template <LogitsBlockLike Block>
JX_DEVICE Allowance AllowanceOfRow(const RowBlock<Block>& block, const Distribution& from) {
  const float all = from.whole.tempered_mass;
  if (from.threshold <= ThresholdAt(-INFINITY)) return {all, from.Limit(all)};
  const bool based = from.base > ThresholdAt(-INFINITY);
  const Masses masses =
      block.MassFrom({based ? from.base : from.threshold, from.threshold, from.threshold},
                     from.whole.shift(), from.exponent_scale);
  return {masses.of[1], from.Limit(based ? masses.of[0] : all)};
}

}  // namespace jx::logits
