// `top_k` and `log_probs`: what each needs from the tile statistics, and does with one row.
#pragma once

#include "core/logits/stats.h"
#include "core/logits/top.h"

namespace jx::logits {

// A `[rows, length]` result of ids, and one of values.
struct Lists {
  int* ids;
  float* values;
  int length;

  // Writes the list in `scratch.items`, or -1 and NaN.
  template <LogitsBlockLike Block, class Value>
  JX_DEVICE void Write(const RowBlock<Block>& block, bool valid, Value value) const {
    if (block.team.block_in_row() != 0) return;
    const size_t start = size_t(block.row.index) * length;
    JX_NO_UNROLL
    for (int i = Block::Thread(); i < length; i += Block::Threads()) {
      ids[start + i] = valid ? block.scratch.items[i].id() : -1;
      values[start + i] = valid ? value(block.scratch.items[i].logit) : NaN();
    }
  }

  // Replaces each value that `Write` wrote with `value(value, id)`.
  template <LogitsBlockLike Block, class Value>
  JX_DEVICE void Rewrite(const RowBlock<Block>& block, bool valid, Value value) const {
    if (block.team.block_in_row() != 0) return;
    const size_t start = size_t(block.row.index) * length;
    JX_NO_UNROLL
    for (size_t at = start + Block::Thread(); at < start + length; at += Block::Threads()) {
      values[at] = valid ? value(values[at], ids[at]) : NaN();
      if (!valid) ids[at] = -1;
    }
  }
};

struct TopK {
  static constexpr bool kSearches = true;
  TileStats stats;
  Lists lists;
  // The first adds the shift, which can round the second away. Without them, no mass is summed.
  float *logsumexp, *log_sum;

  static TopK Of(const Call& call, const Peers& peers) {
    const Buffer ids = call[out::ids];
    const Shard shard =
        Shard::Of(call, peers, call[in::logits], call[out::summaries], call[out::maxima], {});
    return {{shard, {}, {}, true, !call.Has(out::logsumexp)},
            {ids.as<int>(), call[out::values].as<float>(), int(ids.dims.back())},
            call.Find(out::logsumexp).as<float>(),
            call.Has(out::logsumexp) ? call[out::log_sum].as<float>() : nullptr};
  }

  Longest LongestMessage() const { return {Max(kReportLength, lists.length), 0}; }

  template <LogitsBlockLike Block>
  JX_DEVICE void operator()(const RowBlock<Block>& block) const {
    const LogitsSummary whole = block.Summarise(kLog2E, true).summary;
    const bool valid = !whole.has_nan() && ListTop(block, lists.length, whole.key()) > 0;
    lists.Write(block, valid, [](float logit) { return logit; });
    if (Block::Thread() != 0 || !logsumexp) return;
    const float log_mass = valid ? logf(whole.mass) : NaN();
    logsumexp[block.row.index] = whole.shift() + log_mass;
    log_sum[block.row.index] = log_mass;
  }
};

struct LogProbs {
  static constexpr bool kSearches = false;
  TileStats stats;
  const int* targets;
  int vocab;
  float *logprobs, *shift, *log_sum;

  static LogProbs Of(const Call& call, const Peers& peers) {
    return {{Shard::Of(call, peers), {}, {}, false},
            call[in::targets].as<int>(),
            int(call[setting::vocab]),
            call[out::logprobs].as<float>(),
            call[out::shift].as<float>(),
            call[out::log_sum].as<float>()};
  }

  Longest LongestMessage() const { return {kReportLength, 0}; }

  template <LogitsBlockLike Block>
  JX_DEVICE void operator()(const RowBlock<Block>& block) const {
    const int row = block.row.index, target = targets[row];
    const float logit = block.row.template LogitOf<Block>(target);
    const RowReport report = block.Summarise(kLog2E, false, target, logit);
    const LogitsSummary& whole = report.summary;
    const float logprob = whole.LogProbability(report.logit);
    if (Block::Thread() != 0) return;
    logprobs[row] = !block.team.ok() || target >= vocab ? NaN() : target < 0 ? 0 : logprob;
    shift[row] = whole.shift();
    log_sum[row] = logf(whole.mass);
  }
};

}  // namespace jx::logits
