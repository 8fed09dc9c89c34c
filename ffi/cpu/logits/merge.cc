// `merge_logits`, `all_gather` and `merge_fragments` on the CPU.
#include "core/logits/merge.h"

#include "core/logits/fragments.h"
#include "cpu/logits/block.h"

namespace jx::cpu {
namespace {

void RunLogits(const Call& call, const Context& context) {
  const auto merge = logits::Merge::Plan(call, context.peers, 1, 4 << 10, 256 << 10);
  logits::WithUnit(merge.unit_bytes, [&](auto unit) {
    logits::MergeLogits<LogitsBlock, decltype(unit)>(merge, context.peers);
  });
}

void RunFragments(const Call& call, const Context&) {
  const auto fragments = logits::Fragments::Of(call);
  logits::WithUnit(fragments.alignment, [&](auto unit) {
    logits::MergeFragments<LogitsBlock, decltype(unit)>(fragments);
  });
}

const Op<Context> merge_logits(logits::op::kMerge, RunLogits);
const Op<Context> all_gather(logits::op::kGather, RunLogits);
const Op<Context> merge_fragments(logits::op::kFragments, RunFragments);

}  // namespace
}  // namespace jx::cpu
