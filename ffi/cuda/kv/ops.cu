// A call's kernels overlap their launches by programmatic dependent launch. Each still waits for
// the whole of the kernel before it, before it touches any memory.
#include "core/kv/ops.h"
#include "cuda/kv/block.cuh"
#include "cuda/kv/copy.h"

namespace jx::cuda {

enum class Place { kAlone, kFirst, kLast };

template <class Phase, Place kPlace>
__global__ void __launch_bounds__(kKvThreads, 1)
    KvCall(const __grid_constant__ kv::Transfer transfer) {
  if (kPlace == Place::kFirst) ptx::LetNextKernelStart();
  if (kPlace == Place::kLast) ptx::AwaitLastKernel();
  Phase::template Run<KvBlock>(transfer);
}

__global__ void __launch_bounds__(kKvThreads, 1)
    KvPairPages(const __grid_constant__ kv::Pairing pairing) {
  kv::PairPages<KvBlock>(pairing);
}

__global__ void KvBreak(kv::Entries entries) { kv::BreakAll<KvBlock>(entries); }

namespace {

struct Kernels {
  using Context = cuda::Context;
  static constexpr int64_t kLongRun = INT64_MAX;

  template <class Phase, Place kPlace = Place::kAlone>
  static void Run(const Context& context, const kv::Transfer& transfer) {
    const bool is_early = kPlace == Place::kLast && HasHopperFeatures(context);
    const Grid grid{.blocks = 1, .threads = kKvThreads, .starts_early = is_early};
    Launch<KvCall<Phase, kPlace>>(context, grid, transfer);
  }

  template <class Phase>
  static constexpr auto RunFirst = Run<Phase, Place::kFirst>;
  template <class Phase>
  static constexpr auto RunLast = Run<Phase, Place::kLast>;

  static void Pair(const Context& context, const kv::Pairing& pairing) {
    Launch<KvPairPages>(context, {1, kKvThreads}, pairing);
  }

  static constexpr auto Copy = LaunchCopy;

  static void Break(const Context& context, const kv::Entries& entries) {
    Launch<KvBreak>(context, {1, kKvThreads}, entries);
  }
};

const kv::Ops<Kernels> registered;

}  // namespace
}  // namespace jx::cuda
