// `merge_logits`, `all_gather` and `merge_fragments` on CUDA.
#include "core/logits/fragments.h"
#include "core/logits/merge.h"
#include "cuda/logits/block.cuh"
#include "cuda/occupancy.h"

namespace jx::cuda {
namespace {

// While one block waits for its peers, the others on its SM copy.
constexpr int kMergeThreads = 256, kMergeBlocksPerSm = 4;
constexpr size_t kLeastPiece = 4 << 10, kMostPiece = 16 << 10;
constexpr int kFragmentThreads = 1024;

template <class Unit>
__global__ __launch_bounds__(kMergeThreads, kMergeBlocksPerSm) void MergeLogits(
    const __grid_constant__ logits::Merge merge, const __grid_constant__ Peers peers) {
  logits::MergeLogits<LogitsBlock, Unit>(merge, peers);
}

template <class Unit>
__global__ __launch_bounds__(kFragmentThreads) void MergeFragments(
    const __grid_constant__ logits::Fragments fragments) {
  logits::MergeFragments<LogitsBlock, Unit>(fragments);
}

void RunLogits(const Call& call, const Context& context) {
  // All instances have the same launch bounds and no shared memory, so one answers for them.
  const int resident = context.sm_count() * BlocksThatFit<MergeLogits<Vector>>(
                                                context, kMergeBlocksPerSm, kMergeThreads);
  const auto merge = logits::Merge::Plan(call, context.peers, resident, kLeastPiece, kMostPiece);
  logits::WithUnit(merge.unit_bytes, [&](auto unit) {
    Launch<MergeLogits<decltype(unit)>>(context, {unsigned(merge.blocks), kMergeThreads}, merge,
                                        context.peers);
  });
}

void RunFragments(const Call& call, const Context& context) {
  const auto fragments = logits::Fragments::Of(call);
  logits::WithUnit(fragments.alignment, [&](auto unit) {
    const unsigned blocks =
        Min<size_t>(fragments.Pieces(sizeof unit) + 1, context.device.sm_count());
    Launch<MergeFragments<decltype(unit)>>(context, {blocks, kFragmentThreads}, fragments);
  });
}

const Op<Context> merge_logits(logits::op::kMerge, RunLogits);
const Op<Context> all_gather(logits::op::kGather, RunLogits);
const Op<Context> merge_fragments(logits::op::kFragments, RunFragments);

}  // namespace
}  // namespace jx::cuda
