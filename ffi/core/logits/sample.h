// `sample`, where it takes two launches: what it needs from the tile statistics, and does with one
// row.
#pragma once

#include "core/logits/draw.h"
#include "core/logits/row_ops.h"
#include "core/logits/support.h"

namespace jx::logits {

struct SampleArguments {
  TileStats stats;
  Filters filters;
  int* tokens;
  float* logprobs;  // Null if they are unused.
  Lists lists;

  static SampleArguments Of(const Call& call, const Peers& peers) {
    const Buffer ids = call.Find(out::top_ids);
    const Filters filters = Filters::Of(call);
    const Logprobs logprobs = call[setting::logprobs];
    const bool list_suffices = logprobs == Logprobs::kUnused && filters.order != Order::kJoint;
    const Shard shard = Shard::Of(call, peers, call[in::logits], call[out::summaries],
                                  call[out::maxima], call[out::noise_bounds]);
    return {{shard, filters.temperature, RowKeys::Of(call[in::keys]), bool(ids),
             logprobs != Logprobs::kRaw, list_suffices ? filters.top_k : PerRow<int>{},
             Min(kLongestList, filters.vocab - 1)},
            filters,
            call[out::token].as<int>(),
            call.Find(out::logprob).as<float>(),
            ids ? Lists{ids.as<int>(), call[out::top_logprobs].as<float>(), int(ids.dims.back())}
                : Lists{}};
  }

  // The row's distribution, but for its thresholds. `scans` says that the strips may be read next.
  template <LogitsBlockLike Block>
  JX_DEVICE Distribution Summarise(const RowBlock<Block>& block, const RowFilters& row,
                                   bool scans) const {
    Distribution from = Distribution::Of(row, stats.keys[block.row.index]);
    scans &= stats.KeepsMaxima(row.temperature);
    from.whole = block.Summarise(from.exponent_scale, scans, row.Checksum(from.noise)).summary;
    return from;
  }

  template <LogitsBlockLike Block, class Logprob>
  JX_DEVICE void Write(const RowBlock<Block>& block, bool valid, Key token, Logprob logprob) const {
    if (Block::Thread() != 0 || block.team.block_in_row() != 0) return;
    valid &= block.team.ok();
    tokens[block.row.index] = valid ? IdOf(token) : -1;
    if (logprobs) logprobs[block.row.index] = valid ? logprob(ValueOf(token), IdOf(token)) : NaN();
  }
};

// With raw log-probabilities, or none. Without `kDraws`, the temperature is known to be 0 and no
// list is asked for.
template <bool kDraws>
struct Sample : SampleArguments {
  static constexpr bool kSearches = kDraws;

  static Sample Of(const Call& call, const Peers& peers) {
    return {SampleArguments::Of(call, peers)};
  }

  Longest LongestMessage() const {
    return kDraws ? Longest{kLongestList, kReportLength} : Longest{kReportLength, 0};
  }

  template <LogitsBlockLike Block>
  JX_DEVICE void operator()(const RowBlock<Block>& block) const {
    RowFilters row = filters[block.row.index];
    if (!kDraws) row.temperature = 0;
    Distribution from = Summarise(block, row, kDraws);
    const LogitsSummary& whole = from.whole;
    const bool valid = whole.mass > 0 && row.valid();
    const int k = ListedK(row), length = kDraws ? Max(lists.length, k) : 0;
    const bool listed = valid && length > 0 && ListTop(block, length, whole.key()) > 0;
    auto logprob = [&](float logit, int = 0) { return whole.LogProbability(logit); };
    if (kDraws) lists.Write(block, listed, logprob);

    Key token = whole.key();
    if (valid && row.temperature > 0 && block.team.ok()) {
      from.FindThresholds(block, row);
      token = k ? DrawFromList(block, from, k) : DrawByRejection(block, from);
    }
    Write(block, valid, token, logprob);
  }
};

// With the log-probabilities of the distribution that is drawn from.
struct SampleFromSupport : SampleArguments {
  static constexpr bool kSearches = true;

  static SampleFromSupport Of(const Call& call, const Peers& peers) {
    return {SampleArguments::Of(call, peers)};
  }

  Longest LongestMessage() const { return {kLongestList, kBinsLength}; }

  template <LogitsBlockLike Block>
  JX_DEVICE void operator()(const RowBlock<Block>& block) const {
    const RowFilters row = filters[block.row.index];
    Distribution from = Summarise(block, row, true);
    const bool valid = from.whole.mass > 0 && row.valid();
    const int length = Max(lists.length, ListedForSupport(row, from, filters.vocab));
    const bool listed = valid && length > 0 && ListTop(block, length, from.whole.key()) > 0;
    lists.Write(block, listed, [](float logit) { return logit; });

    Key token = from.whole.key();
    const Support support =
        valid ? FindSupport(block, row, from, filters.vocab) : Support{token, 1};
    if (support.threshold != token) token = DrawFromSupport(block, from, support, [](auto&&...) {});
    const float log_mass = logf(support.mass);
    auto logprob = [&](float logit, int id) {
      return KeyOf(logit, id) >= support.threshold ? from.Scaled(logit) - log_mass : -INFINITY;
    };
    lists.Rewrite(block, valid && block.team.ok(), logprob);
    Write(block, valid, token, logprob);
  }
};

}  // namespace jx::logits
