// The buffers and settings of the logits ops. core/signature.h explains the lines.
#pragma once

#include "core/signature.h"

namespace jx::logits {

namespace op {
inline const Signature kSample{"sample", kInGroup};
inline const Signature kGreedy{"sample_greedy", kInGroup};
inline const Signature kTopK{"top_k", kInGroup};
inline const Signature kLogProbs{"log_probs", kInGroup};
inline const Signature kMerge{"merge_logits", kInGroup};
inline const Signature kGather{"all_gather", kInGroup};  // It has kMerge's kernel.
inline const Signature kFragments{"merge_fragments", kLocal};
inline const OpSet kSamplers = kSample | kGreedy;
inline const OpSet kRowOps = kSamplers | kTopK | kLogProbs;
}  // namespace op

namespace in {
using namespace op;
inline const Operand logits{"logits", {kRowOps | kMerge, kFloats, From(1)}};
inline const Operand keys{"keys", {kSamplers, kUint32, From(1)}};
inline const Operand temperature{"temperature", {kSamplers, kFloat32, From(0)}};
inline const Operand top_k{"top_k", {kSamplers, kInt32, From(0)}};
inline const Operand top_p{"top_p", {kSamplers, kFloat32, From(0)}};
inline const Operand min_p{"min_p", {kSamplers, kFloat32, From(0)}};
inline const Operand targets{"targets", {kLogProbs, kInt32, From(0)}};
inline const Operand x{"x", {kGather, kAnyType, From(1)}};  // A row has an even number of bytes.

inline const Operand history{"history", {kFragments, kAnyType, Exactly(4)}};
inline const Operand fragments{"fragments", {kFragments, Like(history), From(3, 4), kList}};
inline const Operand slots{"slots", {kFragments, kInt32, Exactly(1)}};
inline const Operand offsets{"offsets", {kFragments, kInt32, Exactly(1)}};
inline const Operand counts{"counts", {kFragments, kInt32, From(1, 2), kOptional}};
}  // namespace in

namespace out {
using namespace op;
// The digest is typed as words, so that `jax.debug_nans` does not read what is never written.
inline const Result summaries{"summaries", {kRowOps, kUint32, From(2)}};
inline const Result maxima{"maxima", {kSamplers | kTopK, kUint32, From(1)}};
inline const Result ceilings{"ceilings", {kSamplers, kUint32, From(1)}};

inline const Result token{"token", {kSamplers, kInt32, From(0)}};
inline const Result logprob{"logprob", {kSamplers, kFloat32, From(0)}};
inline const Result top_ids{"top_ids", {kSample, kInt32, From(1), kOptional}};
inline const Result top_logprobs{"top_logprobs", {kSample, kFloat32, From(1), kOptional}};
inline const Result values{"values", {kTopK, kFloat32, From(1)}};
inline const Result ids{"ids", {kTopK, kInt32, From(1)}};
inline const Result logsumexp{"logsumexp", {kTopK, kFloat32, From(0)}};
inline const Result log_sum{"log_sum", {kTopK | kLogProbs, kFloat32, From(0)}};
inline const Result logprobs{"logprobs", {kLogProbs, kFloat32, From(0)}};
inline const Result shift{"shift", {kLogProbs, kFloat32, From(0)}};
inline const Result merged{"merged", {kMerge, Like(in::logits), From(1)}};
inline const Result whole{"whole", {kGather, Like(in::x), From(1)}};

inline const Result history{"history", {kFragments, Like(in::history), Exactly(4), kInPlace}};
inline const Result status{"status", {kFragments, kInt32, Exactly(0)}};
}  // namespace out

namespace setting {
using namespace op;
inline const Setting<int64_t> vocab{"vocab", kRowOps | kMerge};
inline const Setting<double> softcap{"softcap", kSamplers, kOptional};
inline const Setting<int64_t> listed{"listed", kSamplers};
inline const Setting<int64_t> k{"k", kTopK};
inline const Setting<int64_t> ranks{"ranks", kGather};
}  // namespace setting

}  // namespace jx::logits
