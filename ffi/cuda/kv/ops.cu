#include "core/kv/ops.h"
#include "cuda/kv/block.cuh"
#include "cuda/kv/copy.h"
#include "cuda/kv/fused.h"

namespace jx::cuda {

template <class Phase>
__global__ void __launch_bounds__(kKvThreads, 1)
    KvCall(const __grid_constant__ kv::Transfer transfer) {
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

  template <class Phase>
  static void Run(const Context& context, const kv::Transfer& transfer) {
    Launch<KvCall<Phase>>(context, {1, kKvThreads}, transfer);
  }

  static void Pair(const Context& context, const kv::Pairing& pairing) {
    Launch<KvPairPages>(context, {1, kKvThreads}, pairing);
  }

  static constexpr auto Copy = LaunchCopy;
  static constexpr auto RunFused = LaunchFused;

  static void Break(const Context& context, const kv::Entries& entries) {
    Launch<KvBreak>(context, {1, kKvThreads}, entries);
  }
};

const kv::Ops<Kernels> registered;

}  // namespace
}  // namespace jx::cuda
