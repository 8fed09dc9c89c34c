// `verify` with draft logits, in three launches.
//  1. The statistics pass over both kinds of logits.
//  2. `WeighDrafts`, a team a row: its support, and the probability that it gives to its draft.
//  3. `SettleDrafts`, a team a request: the first draft that fails, and the token in its place.
#pragma once

#include "core/logits/draw.h"
#include "core/logits/stats.h"
#include "core/logits/support.h"
#include "core/logits/top.h"

namespace jx::logits {

// The drafts may have been sampled with the same keys. A rejection then says something of the noise
// of `sample`, and a draw with that noise would be biased.
inline constexpr uint32_t kVerifyStream = 0x76657269;

// What the second launch leaves of a row. It has the same bits on every rank, so the third launch
// takes the same turns on all.
struct alignas(16) Finding {
  Support support;  // Its mass is NaN for a bad row.
  Key top;
  float chance;  // Of the draft.
  int draft;     // Negative for none.

  JX_HOST_DEVICE bool valid() const { return support.mass > 0; }
};

struct VerifyArguments {
  static constexpr bool kSearches = true;
  TileStats stats, draft_stats;
  Filters filters;
  int length;  // K
  const int* drafts;
  Finding* findings;  // Of all rows of the logits, then of all rows of the draft logits.
  int *tokens, *counts;

  static VerifyArguments Of(const Call& call, const Peers& peers) {
    const Filters filters = Filters::Of(call);
    const Shard drafted = Shard::Of(call, peers, call[in::draft_logits], call[out::draft_summaries],
                                    call[out::draft_maxima], {});
    return {{Shard::Of(call, peers), filters.temperature,
             RowKeys::Of(call[in::keys], kVerifyStream), false, true},
            {drafted, filters.temperature, {}, false, true},
            filters,
            int(call[in::drafts].dims.back()),
            call[in::drafts].as<int>(),
            call[out::findings].as<Finding>(),
            call[out::tokens].as<int>(),
            call[out::count].as<int>()};
  }

  JX_HOST_DEVICE int rows() const { return stats.shard.rows + draft_stats.shard.rows; }
  int requests() const { return stats.shard.rows / (length + 1); }

  // Where one of all the rows lies.
  struct Place {
    const TileStats& stats;
    int row, request, position;
  };
  JX_HOST_DEVICE Place PlaceOf(int index) const {
    const bool drafted = index >= stats.shard.rows;
    const int row = drafted ? index - stats.shard.rows : index, each = length + !drafted;
    return {drafted ? draft_stats : stats, row, row / each, row % each};
  }

  template <LogitsBlockLike Block, bool kOnce = false>
  JX_DEVICE void ComputeTileStats(int index, int tile) const {
    const Place place = PlaceOf(index);
    logits::ComputeTileStats<Block, kOnce>(place.stats, place.row, tile, place.request);
  }
};

struct WeighDrafts : VerifyArguments {
  Longest LongestMessage() const { return {kLongestList, kBinsLength}; }

  template <LogitsBlockLike Block>
  JX_DEVICE void operator()(const RowBlock<Block>& of_all) const {
    constexpr int kNone = -1, kPastTheEnd = -2;
    const Place place = PlaceOf(of_all.row.index);
    const RowBlock<Block> block{{place.stats.shard, place.row}, of_all.team, of_all.scratch};
    const int* own = drafts + size_t(place.request) * length;
    int draft = place.position < length ? Max(own[place.position], kNone) : kNone;
    JX_NO_UNROLL
    for (int i = 0; i < place.position; i++) draft = own[i] < 0 ? kPastTheEnd : draft;

    const RowFilters row = filters[place.request];
    Distribution from = Distribution::Of(row, place.stats.keys[place.row]);
    const RowReport report =
        block.Summarise(from.exponent_scale, row.k > 0 || row.top_p < 1,
                        row.Checksum(from.noise, draft), block.row.template LogitOf<Block>(draft));
    from.whole = report.summary;

    Finding finding{{0, NaN()}, from.whole.key(), 0, draft};
    if (from.whole.mass > 0 && row.valid() && draft != kPastTheEnd) {
      const int listed = ListedForSupport(row, from, filters.vocab);
      if (listed) ListTop(block, listed, finding.top);
      const Support support = FindSupport(block, row, from, filters.vocab);
      if (draft >= 0 && draft < filters.vocab && KeyOf(report.logit, draft) >= support.threshold) {
        finding.chance = from.Weight<Block>(report.logit) / support.mass;
      }
      if (block.team.ok()) finding.support = support;
    }
    if (Block::Thread() == 0 && block.team.block_in_row() == 0)
      findings[of_all.row.index] = finding;
  }
};

struct SettleDrafts : VerifyArguments {
  Longest LongestMessage() const { return {kReportLength, 0}; }

  template <LogitsBlockLike Block>
  JX_DEVICE void operator()(const RowBlock<Block>& of_request) const {
    Team<Block>& team = of_request.team;
    const int request = of_request.row.index, first = request * (length + 1);
    const int first_drafted = request * length;
    const Finding *ps = findings + first, *qs = findings + stats.shard.rows + first_drafted;
    Key stop = 0;  // The earliest position is the greatest.
    JX_NO_UNROLL
    for (int i = Block::Thread(); i <= length; i += Block::Threads()) {
      const bool accepted = i < length && ps[i].valid() && qs[i].valid() && qs[i].chance > 0 &&
                            stats.keys[first + i].Coin() * qs[i].chance < ps[i].chance;
      if (!accepted) stop = Max(stop, KeyOf(0, i));
    }
    const int at = IdOf(Block::Best(stop));
    const Finding p = ps[at], q = p.draft >= 0 ? qs[at] : p;
    const bool valid = team.AwaitHandshake() && p.valid() && q.valid();

    Key token = p.top;
    if (valid && p.support.threshold != p.top) {
      const RowBlock<Block> block{{stats.shard, first + at}, team, of_request.scratch};
      token = Draw(block, filters[request], p, q, {draft_stats.shard, first_drafted + at});
    }
    const int count = valid && team.ok() ? at + 1 : 0;
    JX_NO_UNROLL
    for (int i = Block::Thread(); i <= length; i += Block::Threads()) {
      tokens[first + i] = i >= count ? -1 : i < at ? ps[i].draft : IdOf(token);
    }
    if (Block::Thread() == 0) counts[request] = count;
  }

 private:
  // From max(p - q, 0) in place of a draft that q could have given. Otherwise, or where nothing is
  // left, from p.
  template <LogitsBlockLike Block>
  JX_DEVICE Key Draw(const RowBlock<Block>& block, const RowFilters& row, const Finding& p,
                     const Finding& q, const Row& drafted) const {
    Distribution from = Distribution::Of(row, stats.keys[block.row.index]), draft = from;
    from.whole.top = ValueOf(p.top), draft.whole.top = ValueOf(q.top);
    const float ratio = p.support.mass / q.support.mass;
    bool rejected = p.draft >= 0 && q.chance > 0;
    auto subtract = [&](int id, const float (&logits)[4], float (&scores)[4]) {
      if (!rejected) return;
      float others[4];
      drafted.Load<Block>(id, 0, others);
      JX_UNROLL
      for (int i = 0; i < 4; i++) {
        if (KeyOf(others[i], id + i) < q.support.threshold) continue;
        const float share =
            ratio * Block::Exp2(draft.Exponent(others[i]) - from.Exponent(logits[i]));
        scores[i] = share < 1 ? scores[i] + kLn2 * Block::Log2(1 - share) : -INFINITY;
      }
    };
    JX_NO_UNROLL
    for (;; rejected = false) {
      const Key token = DrawFromSupport(block, from, p.support, subtract);
      if (token || !rejected) return token;
    }
  }
};

}  // namespace jx::logits
