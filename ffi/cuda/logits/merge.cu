// `merge_logits` and `merge_fragments` on CUDA.
#include "core/all_gather/unit.h"
#include "core/logits/fragments.h"
#include "cuda/all_gather/gather.h"
#include "cuda/logits/block.cuh"

namespace jx::cuda {
namespace {

constexpr int kFragmentThreads = 1024;

template <class Unit>
__global__ __launch_bounds__(kFragmentThreads) void MergeFragments(
    const __grid_constant__ logits::Fragments fragments) {
  logits::MergeFragments<LogitsBlock, Unit>(fragments);
}

void RunLogits(const Call& call, const Context& context) {
  AllGather(call[logits::in::logits], call[logits::out::merged], context);
}

void RunFragments(const Call& call, const Context& context) {
  const auto fragments = logits::Fragments::Of(call);
  all_gather::WithUnit(fragments.alignment, [&](auto unit) {
    const unsigned blocks =
        Min<size_t>(fragments.Pieces(sizeof unit) + 1, context.device.sm_count());
    Launch<MergeFragments<decltype(unit)>>(context, {blocks, kFragmentThreads}, fragments);
  });
}

const Op<Context> merge_logits(logits::op::kMerge, RunLogits);
const Op<Context> merge_fragments(logits::op::kFragments, RunFragments);

}  // namespace
}  // namespace jx::cuda
