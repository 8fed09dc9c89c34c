#include "core/kv/ops.h"
#include "cuda/block.cuh"
#include "cuda/kv/copy.h"

namespace jx::cuda {

struct KvBlock : Block {
  template <class T>
  static JX_DEVICE T& Shared() {
    __shared__ T object;
    return object;
  }
  static JX_DEVICE int32_t AtomicIncrement(int32_t* counter) { return atomicAdd(counter, 1); }
  static JX_DEVICE int32_t AtomicCas(int32_t* at, int32_t expected, int32_t desired) {
    return atomicCAS(at, expected, desired);
  }
};

static_assert(kv::KvBlockLike<KvBlock>);

namespace {

constexpr unsigned kThreads = 512;

}  // namespace

template <class Phase>
__global__ void __launch_bounds__(kThreads, 1)
    KvCall(const __grid_constant__ kv::Transfer transfer) {
  Phase::template Run<KvBlock>(transfer);
}

__global__ void __launch_bounds__(kThreads, 1)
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
    Launch<KvCall<Phase>>(context, {1, kThreads}, transfer);
  }

  static void Pair(const Context& context, const kv::Pairing& pairing) {
    Launch<KvPairPages>(context, {1, kThreads}, pairing);
  }

  static constexpr auto Copy = LaunchCopy;

  static void Break(const Context& context, const kv::Entries& entries) {
    Launch<KvBreak>(context, {1, kThreads}, entries);
  }
};

const kv::Ops<Kernels> registered;

}  // namespace
}  // namespace jx::cuda
