// The kernel that moves KV bytes. It waits for no rank, and its time follows the pieces that are
// listed.
#include "cuda/kv/block.cuh"
#include "cuda/kv/copy.h"

namespace jx::cuda {
namespace {

constexpr unsigned kThreads = 256;

// In rounds, of a step on each of a warp's threads. With a claim for every round, the atomics hold
// up a whole H200.
constexpr uint32_t kLongBatch = 4;

// On each SM. Transposing takes more registers.
template <class Word, class Element>
constexpr unsigned kResidentBlocks = sizeof(Word) == sizeof(Element) ? 4 : 3;

}  // namespace

// A warp copies a batch at a time. SMs differ in speed, so in a long copy it claims
// whichever batch is next. A larger grid would balance them too, but would slow the receive that
// finds nothing, and a block that claims as one loses more at its barrier than it gains.
template <class Word, class Element>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Word, Element>)
    KvCopy(const __grid_constant__ kv::CopyDescriptor copy, kv::Divisor steps, uint32_t* claims) {
  ptx::AwaitLastKernel();
  ptx::LetNextKernelStart();
  const uint32_t pieces = copy.work->count, warps = gridDim.x * (kThreads / Block::kLanes);
  const uint64_t rounds = CeilDiv(uint64_t(pieces) * copy.steps, Block::kLanes);
  const bool is_long = rounds > 2 * kLongBatch * warps;
  const bool claiming = claims && is_long && Block::Lane() == 0;
  const uint32_t each = is_long ? kLongBatch : 1;
  const uint32_t batches = is_long ? CeilDiv(rounds, kLongBatch) : rounds;
  for (uint32_t batch = (blockIdx.x * kThreads + threadIdx.x) / Block::kLanes; batch < batches;) {
    // There is one claim for each batch, so the last wraps the count to 0 for the next launch.
    const uint32_t claim = claiming ? atomicInc(claims, batches - 1) : batch;
    JX_NO_UNROLL
    for (uint32_t i = 0; i < each; i++) {
      const uint64_t round = uint64_t(batch) * each + i;
      const auto [piece, index] = steps.Divide(round * Block::kLanes + Block::Lane());
      if (piece >= pieces) break;
      copy.Run<Word, Element, GlobalMemory>(copy.Find(copy.work->pieces()[piece], index));
    }
    batch = warps + __shfl_sync(~0u, claim, 0);
  }
}

void LaunchCopy(const Context& context, const kv::CopyDescriptor& copy, int64_t max_pieces,
                uint32_t* claims) {
  kv::WithTypes(copy, [&]<class Word, class Element>(Word, Element) {
    const int64_t resident = kResidentBlocks<Word, Element> * context.device.sm_count();
    const unsigned blocks = Min(CeilDiv(max_pieces * copy.steps, kThreads), resident);
    const auto steps = kv::Divisor::Of(copy.steps);
    // A grid that starts early stays resident while a receive waits. It must leave some SM nearly
    // empty, for the large blocks of other streams.
    const bool is_small = 2 * blocks < resident - context.device.sm_count();
    const bool is_early = claims && is_small && HasHopperFeatures(context);
    const Grid grid{.blocks = blocks, .threads = kThreads, .starts_early = is_early};
    Launch<KvCopy<Word, Element>>(context, grid, copy, steps, claims);
  });
}

}  // namespace jx::cuda
