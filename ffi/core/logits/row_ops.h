// `sample`, `top_k` and `log_probs`: what each needs from the digest, and does with one row.
#pragma once

#include "core/logits/draw.h"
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
    if (block.team.twin() != 0) return;
    const size_t start = size_t(block.row.index) * length;
    JX_NO_UNROLL
    for (int i = Block::Thread(); i < length; i += Block::Threads()) {
      ids[start + i] = valid ? block.scratch.items[i].id() : -1;
      values[start + i] = valid ? value(block.scratch.items[i].logit) : NaN();
    }
  }
};

struct TopK {
  static constexpr bool kSearches = true, kUsesTwins = false;
  Digest digest;
  Lists lists;
  float *logsumexp, *log_sum;  // The first adds the shift, which can round the second away.

  static TopK Of(const Call& call, const Peers& peers) {
    const Buffer ids = call[out::ids];
    return {{Shard::Of(call, peers), {}, {}, true},
            {ids.as<int>(), call[out::values].as<float>(), int(ids.dims.back())},
            call[out::logsumexp].as<float>(),
            call[out::log_sum].as<float>()};
  }

  int LongestMessage() const { return Max(kReportLength, lists.length); }

  template <LogitsBlockLike Block>
  JX_DEVICE void operator()(const RowBlock<Block>& block) const {
    const LogitsSummary whole = block.Summarise(kLog2E, true).summary;
    const bool valid = !whole.has_nan() && ListTop(block, lists.length, whole.key()) > 0;
    lists.Write(block, valid, [](float logit) { return logit; });
    if (Block::Thread() != 0) return;
    const float log_mass = valid ? logf(whole.mass) : NaN();
    logsumexp[block.row.index] = whole.shift() + log_mass;
    log_sum[block.row.index] = log_mass;
  }
};

struct LogProbs {
  static constexpr bool kSearches = false, kUsesTwins = false;
  Digest digest;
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

  int LongestMessage() const { return kReportLength; }

  template <LogitsBlockLike Block>
  JX_DEVICE void operator()(const RowBlock<Block>& block) const {
    const int row = block.row.index, target = targets[row];
    float logits[4] = {};
    if (block.row.Holds(target)) block.row.template Load<Block>(target / 4 * 4, 0, logits);
    const RowReport report = block.Summarise(kLog2E, false, target, Pick(logits, target));
    const LogitsSummary& whole = report.summary;
    const float logprob = whole.LogProbability(report.logit);
    if (Block::Thread() != 0) return;
    logprobs[row] = !block.team.ok() || target >= vocab ? NaN() : target < 0 ? 0 : logprob;
    shift[row] = whole.shift();
    log_sum[row] = logf(whole.mass);
  }
};

// Without `kDraws`, the temperature is known to be 0 and no list is asked for.
template <bool kDraws>
struct Sample {
  static constexpr bool kSearches = kDraws, kUsesTwins = kDraws;
  Digest digest;
  PerRow<int> top_k;
  PerRow<float> top_p, min_p;
  int vocab;
  int* tokens;
  float* logprobs;
  Lists lists;

  static Sample Of(const Call& call, const Peers& peers) {
    const Buffer keys = call[in::keys], ids = call.Find(out::top_ids);
    const Lists lists =
        ids ? Lists{ids.as<int>(), call[out::top_logprobs].as<float>(), int(ids.dims.back())}
            : Lists{};
    return {{Shard::Of(call, peers),
             PerRow<float>::Of(call[in::temperature]),
             {keys.as<uint32_t>(), int(keys.dims.back())},
             bool(ids)},
            PerRow<int>::Of(call[in::top_k]),
            PerRow<float>::Of(call[in::top_p]),
            PerRow<float>::Of(call[in::min_p]),
            int(call[setting::vocab]),
            call[out::token].as<int>(),
            call[out::logprob].as<float>(),
            lists};
  }

  int LongestMessage() const { return kDraws ? kLongestList : kReportLength; }

  template <LogitsBlockLike Block>
  JX_DEVICE void operator()(const RowBlock<Block>& block) const {
    const int row = block.row.index;
    const float temperature = kDraws ? digest.temperature[row] : 0, ratio = min_p[row];
    const int k = top_k[row] > 0 && top_k[row] < vocab ? top_k[row] : 0;
    Distribution from;
    from.noise = digest.keys[row];
    from.top_p = top_p[row];
    from.inverse_temperature = 1 / UsableTemperature(temperature);
    from.exponent_scale = ExponentScale(temperature);
    uint32_t checksum = k;
    auto add = [&](auto word) {
      checksum = (checksum ^ checksum >> 15) * 0x9E3779B1u + BitCast<uint32_t>(word);
    };
    JX_UNROLL
    for (uint32_t word : from.noise.key) add(temperature > 0 ? word : 0);
    add(temperature), add(from.top_p), add(ratio);
    const bool scans = kDraws && digest.KeepsMaxima(temperature);
    const LogitsSummary& whole = from.whole =
        block.Summarise(from.exponent_scale, scans, checksum).summary;

    const bool valid =
        whole.mass > 0 && temperature >= 0 && from.top_p == from.top_p && ratio == ratio;
    const bool draws = valid && temperature > 0, from_list = draws && k > 0 && k <= kLongestList;
    const int length = kDraws ? Max(lists.length, from_list ? k : 0) : 0;
    const bool listed = valid && length > 0 && ListTop(block, length, whole.key()) > 0;
    if (kDraws)
      lists.Write(block, listed, [&](float logit) { return whole.LogProbability(logit); });

    Key token = whole.key();
    if (draws && block.team.ok()) {
      from.floor = FloorAt(-INFINITY);
      if (ratio > 0) from.floor = from.FloorOfRatio(fminf(ratio, 1), temperature);
      if (k > kLongestList) from.floor = FloorOfBest(block, k, from.floor, token);
      token = from_list ? DrawFromList(block, from, k) : DrawByRace(block, from);
    }
    if (Block::Thread() != 0 || block.team.twin() != 0) return;
    tokens[row] = valid && block.team.ok() ? IdOf(token) : -1;
    logprobs[row] = valid && block.team.ok() ? whole.LogProbability(ValueOf(token)) : NaN();
  }
};

}  // namespace jx::logits
