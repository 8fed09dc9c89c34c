// The kernel that moves KV bytes. It never waits, and its time follows the pieces that are listed.
#include "cuda/kv/block.cuh"
#include "cuda/kv/copy.h"

namespace jx::cuda {
namespace {

constexpr unsigned kThreads = 256;

// In rounds, of a step on each of a warp's threads. With a claim for every round, the atomics hold
// up a whole H200.
constexpr uint32_t kLongStint = 4;

// On each SM. Transposing takes more registers.
template <class Word, class Element>
constexpr unsigned kResidentBlocks = sizeof(Word) == sizeof(Element) ? 4 : 3;

}  // namespace

// A warp copies a stint at a time. SMs differ in speed, so in a long copy it claims
// whichever stint is next. A larger grid would balance them too, but would slow the receive that
// finds nothing, and a block that claims as one loses more at its barrier than it gains.
template <class Word, class Element>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Word, Element>)
    KvCopy(const __grid_constant__ kv::Move move, kv::Divisor steps, uint32_t* claims) {
  const uint32_t pieces = move.work->count, warps = gridDim.x * (kThreads / Block::kLanes);
  const uint64_t rounds = CeilDiv(uint64_t(pieces) * move.steps, Block::kLanes);
  const bool is_long = rounds > 2 * kLongStint * warps;
  const bool claiming = claims && is_long && Block::Lane() == 0;
  const uint32_t each = is_long ? kLongStint : 1;
  const uint32_t stints = is_long ? CeilDiv(rounds, kLongStint) : rounds;
  for (uint32_t stint = (blockIdx.x * kThreads + threadIdx.x) / Block::kLanes; stint < stints;) {
    // There is one claim for each stint, so the last wraps the count to 0 for the next launch.
    const uint32_t claim = claiming ? atomicInc(claims, stints - 1) : stint;
    JX_NO_UNROLL
    for (uint32_t i = 0; i < each; i++) {
      const uint64_t round = uint64_t(stint) * each + i;
      const auto [piece, index] = steps.Divide(round * Block::kLanes + Block::Lane());
      if (piece >= pieces) break;
      move.Copy<Word, Element, GlobalMemory>(move.Find(move.work->pieces()[piece], index));
    }
    stint = warps + __shfl_sync(~0u, claim, 0);
  }
}

void LaunchCopy(const Context& context, const kv::Move& move, int64_t max_pieces,
                uint32_t* claims) {
  kv::WithTypes(move, [&]<class Word, class Element>(Word, Element) {
    const int64_t resident = kResidentBlocks<Word, Element> * context.device.sm_count();
    const unsigned blocks = Min(CeilDiv(max_pieces * move.steps, kThreads), resident);
    const auto steps = kv::Divisor::Of(move.steps);
    Launch<KvCopy<Word, Element>>(context, {blocks, kThreads}, move, steps, claims);
  });
}

}  // namespace jx::cuda
