// The buffers and settings of the logits ops. core/signature.h explains the lines.
#pragma once

#include "core/signature.h"

namespace jx::logits {

// What top-p takes its share of: what min-p and top-k leave, what top-k leaves, or the whole row.
enum class Order { kMinPFirst, kMinPLast, kJoint };

// The kernel that draws the tokens. jax_ext/_logits/sample.py chooses it.
enum class Sampler {
  kFromSupport,  // support.h
  kFromStats,    // sample.h
  kNucleusPass,  // nucleus_pass.h
  kOnePass,      // one_pass.h
};

// Which filters a row may have, as far as is known while tracing.
enum class Filtering { kNone, kTopP, kAny };

// Of which distribution `sample` gives log-probabilities, if they are used at all.
enum class Logprobs { kRaw, kSampled, kUnused };

namespace op {
inline const Signature kSample{"sample", kInGroup};
inline const Signature kGreedy{"sample_greedy", kInGroup};
inline const Signature kVerify{"verify", kInGroup};
inline const Signature kTopK{"top_k", kInGroup};
inline const Signature kLogProbs{"log_probs", kInGroup};
inline const Signature kCutoff{"cutoff", kInGroup};
inline const Signature kMerge{"merge_logits", kInGroup};
inline const Signature kFragments{"merge_fragments", kLocal};
inline const OpSet kSamplers = kSample | kGreedy;
inline const OpSet kFiltered = kSamplers | kVerify;
inline const OpSet kRowOps = kFiltered | kTopK | kLogProbs | kCutoff;
}  // namespace op

namespace in {
using namespace op;
inline const Operand logits{"logits", {kRowOps | kMerge, kFloats, From(1)}};
inline const Operand keys{"keys", {kFiltered, kUint32, From(1)}};
inline const Operand temperature{"temperature", {kFiltered, kFloat32, From(0)}};
inline const Operand top_k{
    "top_k", {kFiltered, kInt32, From(0)}, {kCutoff, kInt32, From(0), kOptional}};
inline const Operand top_p{
    "top_p", {kFiltered, kFloat32, From(0)}, {kCutoff, kFloat32, From(0), kOptional}};
inline const Operand min_p{"min_p", {kFiltered, kFloat32, From(0)}};
inline const Operand drafts{"drafts", {kVerify, kInt32, From(1)}};
inline const Operand draft_logits{"draft_logits", {kVerify, kFloats, From(2)}};
inline const Operand targets{"targets", {kLogProbs, kInt32, From(0)}};

inline const Operand history{"history", {kFragments, kAnyType, Exactly(4)}};
inline const Operand fragments{"fragments", {kFragments, Like(history), From(3, 4), kList}};
inline const Operand slots{"slots", {kFragments, kInt32, Exactly(1)}};
inline const Operand offsets{"offsets", {kFragments, kInt32, Exactly(1)}};
inline const Operand counts{"counts", {kFragments, kInt32, From(1, 2), kOptional}};
inline const Operand by_row{"by_row", {kFragments, kInt32, Exactly(1), kOptional}};
}  // namespace in

namespace out {
using namespace op;
// The tile statistics are typed as words, so that `jax.debug_nans` does not read what is never
// written. The kernels of one launch have none.
inline const Result summaries{"summaries",
                              {kVerify | kLogProbs | kCutoff, kUint32, From(2)},
                              {kSamplers | kTopK, kUint32, From(2), kOptional}};
inline const Result maxima{"maxima",
                           {kVerify | kCutoff, kUint32, From(1)},
                           {kSamplers | kTopK, kUint32, From(1), kOptional}};
inline const Result noise_bounds{
    "noise_bounds", {kVerify, kUint32, From(1)}, {kSamplers, kUint32, From(1), kOptional}};
inline const Result draft_summaries{"draft_summaries", {kVerify, kUint32, From(2)}};
inline const Result draft_maxima{"draft_maxima", {kVerify, kUint32, From(1)}};
inline const Result findings{"findings", {kVerify, kUint32, From(2)}};

inline const Result token{"token", {kSamplers, kInt32, From(0)}};
inline const Result logprob{"logprob", {kSamplers, kFloat32, From(0), kOptional}};
inline const Result top_ids{"top_ids", {kSample, kInt32, From(1), kOptional}};
inline const Result top_logprobs{"top_logprobs", {kSample, kFloat32, From(1), kOptional}};
inline const Result tokens{"tokens", {kVerify, kInt32, From(1)}};
inline const Result count{"count", {kVerify, kInt32, From(0)}};
inline const Result values{
    "values", {kTopK, kFloat32, From(1), kOptional}, {kCutoff, kFloat32, From(0)}};
inline const Result ids{"ids", {kTopK, kInt32, From(1)}, {kCutoff, kInt32, From(0)}};
inline const Result logsumexp{"logsumexp", {kTopK, kFloat32, From(0), kOptional}};
inline const Result log_sum{
    "log_sum", {kLogProbs, kFloat32, From(0)}, {kTopK, kFloat32, From(0), kOptional}};
inline const Result logprobs{"logprobs", {kLogProbs, kFloat32, From(0)}};
inline const Result shift{"shift", {kLogProbs, kFloat32, From(0)}};
inline const Result merged{"merged", {kMerge, Like(in::logits), From(1)}};

inline const Result history{"history", {kFragments, Like(in::history), Exactly(4), kInPlace}};
inline const Result status{"status", {kFragments, kInt32, Exactly(0)}};
}  // namespace out

namespace setting {
using namespace op;
inline const Setting<int64_t> vocab{"vocab", kRowOps | kMerge};
inline const Setting<double> softcap{"softcap", kFiltered, kOptional};
inline const Setting<int64_t> listed{"listed", kSamplers};
inline const Choice<Sampler> sampler{"sampler",
                                     kSamplers,
                                     {{"from_support", Sampler::kFromSupport},
                                      {"from_stats", Sampler::kFromStats},
                                      {"nucleus_pass", Sampler::kNucleusPass},
                                      {"one_pass", Sampler::kOnePass}}};
inline const Choice<Filtering> filters{
    "filters",
    kSamplers,
    {{"none", Filtering::kNone}, {"top_p", Filtering::kTopP}, {"any", Filtering::kAny}}};
inline const Choice<Order> order{"order",
                                 kFiltered,
                                 {{"min_p_first", Order::kMinPFirst},
                                  {"min_p_last", Order::kMinPLast},
                                  {"joint", Order::kJoint}}};
inline const Choice<Logprobs> logprobs{
    "logprobs",
    kSamplers,
    {{"raw", Logprobs::kRaw}, {"sampled", Logprobs::kSampled}, {"unused", Logprobs::kUnused}}};
inline const Setting<int64_t> k{"k", kTopK};
// With this, `top_k` gives only the id that `jnp.argmax` would, in one launch.
inline const Setting<int64_t> argmax{"argmax", kTopK, kOptional};
// Whether the last rank holds the first ids.
inline const Setting<int64_t> reversed{"reversed", kCutoff};
}  // namespace setting

}  // namespace jx::logits
