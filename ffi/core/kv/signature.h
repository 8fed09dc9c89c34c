// The buffers and settings of the KV ops. core/signature.h explains the lines.
#pragma once

#include "core/kv/work.h"
#include "core/signature.h"

namespace jx::kv {

namespace op {
inline const Signature kSend{"send_kv", kInGroup};
inline const Signature kSendOnly{"send_kv_only", kInGroup};
inline const Signature kReceive{"recv_kv", kInGroup};
inline const Signature kRelease{"release_kv", kInGroup};
inline const Signature kPair{"pair_pages", kLocal};
inline const Signature kCopy{"copy_pages", kLocal};
inline const OpSet kOnLink = kSend | kSendOnly | kReceive | kRelease;
inline const OpSet kReturnCache = kSend | kReceive | kCopy;
}  // namespace op

namespace in {
using namespace op;
inline const Operand cache{"cache", {kReturnCache | kSendOnly, kAnyType, From(1), kList}};
inline const Operand pages{"pages", {kOnLink, kInt32, From(1, 2)}};
inline const Operand request{"request", {kOnLink, kInt32, From(0, 1)}};
inline const Operand to{"to", {kSend | kSendOnly | kRelease, kInt32, From(0, 1), kOptional}};
inline const Operand metadata{"metadata", {kSend | kSendOnly, kInt32, From(1, 2), kOptional}};
inline const Operand replica{"replica", {kOnLink, kInt32, Exactly(0), kOptional}};  // The caller's.
inline const Operand source_pages{"source_pages", {kPair, kInt32, Exactly(1)}};
inline const Operand target_pages{"target_pages", {kPair, kInt32, Exactly(1)}};
inline const Operand work{"work", {kCopy, kInt32, Exactly(2)}};
}  // namespace in

namespace out {
using namespace op;
inline const Result cache{"cache", {kReturnCache, Like(in::cache), From(1), kList | kInPlace}};
inline const Result status{"status", {kOnLink, kInt32, From(0, 1)}, {kPair, kInt32, Exactly(0)}};
inline const Result work{"work", {kOnLink | kPair, kInt32, Exactly(2)}};
inline const Result set{"set", {kOnLink | kPair, kInt32, Exactly(1)}};
inline const Result notes{"notes", {kOnLink, kInt32, Exactly(2)}};
inline const Result tickets{"tickets", {kOnLink, kInt32, Exactly(2)}};
}  // namespace out

namespace setting {
using namespace op;
inline const Choice<End> side{"side", kOnLink, {{"0", kSource}, {"1", kTarget}}};
inline const Choice<bool> evicts{"mode", kOnLink, {{"put", false}, {"get", true}}};
inline const Setting<std::vector<int64_t>> capacity{"capacity", kOnLink};      // By tier.
inline const Setting<std::vector<int64_t>> subpages{"subpages", kOnLink};      // By side.
inline const Setting<std::vector<int64_t>> replicas{"replicas", kOnLink};      // By side.
inline const Setting<std::vector<int64_t>> copies{"copies", kOnLink | kCopy};  // See plan.h.
inline const Setting<double> timeout{"timeout", kOnLink};
inline const Setting<int64_t> wait{"wait", kOnLink};
inline const Setting<int64_t> cancel{"cancel", kRelease};
inline const Setting<int64_t> metadata_size{"metadata_size", kOnLink};
inline const Setting<int64_t> over_network{"over_network", kOnLink};
inline const Setting<int64_t> owners{"owners", kOnLink};
inline const Setting<int64_t> pool{"pool", kOnLink | kPair};
inline const Setting<int64_t> other_call{"other_call", kOnLink};
}  // namespace setting

}  // namespace jx::kv
