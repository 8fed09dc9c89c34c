// `merge_logits` and `merge_fragments` on the CPU.
#include "core/all_gather/unit.h"
#include "core/logits/fragments.h"
#include "cpu/all_gather/gather.h"
#include "cpu/logits/block.h"

namespace jx::cpu {
namespace {

void RunLogits(const Call& call, const Context& context) {
  AllGather(call[logits::in::logits], call[logits::out::merged], context);
}

void RunFragments(const Call& call, const Context&) {
  const auto fragments = logits::Fragments::Of(call);
  all_gather::WithUnit(fragments.alignment, [&](auto unit) {
    logits::MergeFragments<LogitsBlock, decltype(unit)>(fragments);
  });
}

const Op<Context> merge_logits(logits::op::kMerge, RunLogits);
const Op<Context> merge_fragments(logits::op::kFragments, RunFragments);

}  // namespace
}  // namespace jx::cpu
