// Finding exactly where the nucleus ends, and its mass. A draw needs neither, but a probability
// does.
#pragma once

#include "core/logits/distribution.h"

namespace jx::logits {

template <LogitsBlockLike Block, class LimitOf>
JX_DEVICE Support SupportOfList(const RowBlock<Block>& block, const Distribution& from, int count,
                                LimitOf limit) {
  Key last = 0;        // A place in the list, and the mass through it.
  double through = 0;  // One thread may have a thousand weights to add.
  ForEachKept(block, from, count, limit, [&](int i, const Item& item, float ahead) {
    through = (last ? through : ahead) + from.Weight<Block>(item.logit);
    last = Key(i) << 32 | BitCast<uint32_t>(float(through));
  });
  last = Block::Best(last);
  return {block.scratch.items[last >> 32].key, BitCast<float>(uint32_t(last))};
}

// A nucleus of any size. Each step
//  1. adds up the tokens' weights in bins, and finds the bin in which they reach the limit;
//  2. lists that bin's tokens. If they are few, the team pools and sorts them, and is done.
// The first step's bins are equal spans of logits. Later ones, which take ties, split the keys.
//
// Weights are integers here, so that their sums do not depend on the order of the additions.
template <LogitsBlockLike Block>
class NucleusSearch {
 public:
  JX_DEVICE NucleusSearch(const RowBlock<Block>& block, const Distribution& from, Allowance allowed)
      : block_(block),
        from_(from),
        allowed_(allowed),
        units_(0x1p30f / allowed.mass),
        extent_{from.threshold, from.whole.key()} {}

  // The limit is over 1, and under the mass.
  JX_DEVICE Support Run(int vocab) {
    // The tokens that are more powers of 2 than this under the best cannot reach the limit.
    const float depth = Block::Log2(vocab / (allowed_.mass - allowed_.limit)) + 1;
    const float density = kBins / depth;
    const ThresholdTest bar = ThresholdTest::Of(from_.threshold);
    bool found = Narrow(
        [&](float logit, int id) {
          const float place = -from_.Exponent(logit) * density;
          return logit >= bar.Least(id) && place < kBins ? int(place) : -1;
        },
        [&](int bin) {
          return ThresholdAt(from_.whole.shift() - (bin + 2) / density / from_.exponent_scale);
        });
    JX_NO_UNROLL
    while (found && !few_) {
      const Key high = extent_.high, range = high - extent_.low;
      const int shift = Max(0, Block::BitWidth(range) - 10);
      found = Narrow(
          [&](float logit, int id) {
            const Key distance = high - KeyOf(logit, id);
            return distance <= range ? int(distance >> shift) : -1;
          },
          [](int) { return Key(0); });
    }
    // Unless the group has failed, the limit is then within rounding of the mass.
    if (!found || !Pool()) return {from_.threshold, allowed_.mass};
    Sort<Block>(block_.scratch.items, extent_.count);
    const float before = before_ / units_;
    const Support rest =
        SupportOfList(block_, from_, extent_.count, [&](float) { return allowed_.limit - before; });
    return {rest.threshold, before + rest.mass};
  }

 private:
  // Rounds up or down by the id, so that the errors of many equal or tiny weights cancel.
  JX_DEVICE uint32_t Units(float logit, int id) const {
    const float dither = BitCast<float>(0x3f800000 | id * 0x9E3779B9u >> 9) - 1;
    return uint32_t(Block::MultiplyAdd(from_.Weight<Block>(logit), units_, dither));
  }

  template <class Body>
  JX_DEVICE void ForEachToken(Key threshold, Body body) const {
    const Team<Block>& team = block_.team;
    ForEachTile<Block>(block_.row, Max(threshold, extent_.low), team.block_in_row(),
                       team.blocks_per_row(), [&](const Tile<Block>& tile) {
                         JX_UNROLL
                         for (int i = 0; i < tile.kSize; i++) body(tile.logits[i], tile.id(i));
                       });
  }

  // `bin_of(logit, id)` is -1 for a token that is out. No token of a bin is under
  // `threshold_of(bin)`.
  template <class BinOf, class ThresholdOf>
  JX_DEVICE bool Narrow(BinOf bin_of, ThresholdOf threshold_of) {
    Scratch& scratch = block_.scratch;
    Team<Block>& team = block_.team;
    auto fill = [&] {
      ForEachToken(threshold_of(kBins), [&](float logit, int id) {
        const int bin = bin_of(logit, id);
        if (bin >= 0) Block::AtomicAdd(&scratch.bins[bin], Units(logit, id));
      });
    };
    const uint32_t wanted = Max(1u, uint32_t(allowed_.limit * units_)) - before_;
    if (!FindBin(block_, wanted, team.members() > 1, fill)) return false;
    const int chosen = scratch.bin;
    before_ += scratch.before;

    Key low = KeyOf(INFINITY, 0), high = 0;
    own_ = Append<Block>(scratch, 0, [&](auto next) {
      ForEachToken(threshold_of(chosen), [&](float logit, int id) {
        if (bin_of(logit, id) != chosen) return;
        const Key key = KeyOf(logit, id);
        low = Min(low, key), high = Max(high, key);
        if (const int at = next(); at < kItems) scratch.items[at] = {key, logit, 0};
      });
    });
    team.Gather(Extent{~Block::Best(~low), Block::Best(high), own_}, scratch.extents);
    extent_ = {~Key(0)}, most_ = 0;
    JX_NO_UNROLL
    for (int member = 0; member < team.members(); member++) {
      const Extent& part = scratch.extents[member];
      extent_ = {Min(extent_.low, part.low), Max(extent_.high, part.high),
                 extent_.count + (team.ok() ? part.count : 0)};
      most_ = Max(most_, part.count);
    }
    Block::Sync();
    few_ = extent_.count <= kItems && (team.members() == 1 || most_ <= kBinsLength);
    return team.ok();
  }

  // Adds the other members' tokens to the list.
  JX_DEVICE bool Pool() {
    Team<Block>& team = block_.team;
    Item* items = block_.scratch.items;
    if (team.members() == 1) return true;
    team.Send(most_, [&](int i) { return i < own_ ? BitCast<Vector>(items[i]) : Vector{}; });
    Append<Block>(block_.scratch, own_, [&](auto next) {
      JX_NO_UNROLL
      for (int at = Block::Thread(); at < team.members() * most_; at += Block::Threads()) {
        if (at / most_ == team.me()) continue;
        const Item item = BitCast<Item>(team.Receive(at / most_, at % most_));
        if (item.key && team.ok()) items[next()] = item;
      }
    });
    return team.AwaitHandshake();
  }

  const RowBlock<Block>& block_;
  const Distribution& from_;
  const Allowance allowed_;
  const float units_;       // In a weight of 1.
  Extent extent_;           // Of the tokens, in the whole row, among which the nucleus ends.
  uint32_t before_ = 0;     // The units ahead of them.
  int own_ = 0, most_ = 0;  // How many of them this member has, and any member.
  bool few_ = false;
};

// How many of a row's best tokens `FindSupport` wants listed. A light row's nucleus is likely to
// end among a few.
JX_HOST_DEVICE int ListedForSupport(const RowFilters& filters, const Distribution& from,
                                    int vocab) {
  if (filters.temperature == 0) return 0;
  if (const int k = ListedK(filters)) return k;
  return from.Limit(from.whole.tempered_mass) < 16 ? Min(64, vocab) : 0;
}

// Of a valid row.
template <LogitsBlockLike Block>
JX_DEVICE Support FindSupport(const RowBlock<Block>& block, const RowFilters& filters,
                              Distribution& from, int vocab) {
  const Support best{from.whole.key(), 1};
  if (filters.temperature == 0 || !block.team.ok()) return best;
  from.FindThresholds(block, filters);
  const bool from_list = ListedK(filters);
  Allowance allowed{};
  if (!from_list) {
    allowed = AllowanceOfRow(block, from);
    if (!block.team.ok() || allowed.limit <= 1) return best;
    if (allowed.limit >= allowed.mass) return {from.threshold, allowed.mass};
  }
  if (const int listed = ListedForSupport(filters, from, vocab)) {
    const Support support = SupportOfList(block, from, listed, [&](float mass) {
      return from_list ? from.LimitOfList(mass) : allowed.limit;
    });
    if (from_list || support.mass >= allowed.limit) return support;
  }
  return NucleusSearch<Block>(block, from, allowed).Run(vocab);
}

}  // namespace jx::logits
