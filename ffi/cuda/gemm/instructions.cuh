// The GEMM's PTX: mbarriers, TMA and the tensor cores. All of it needs compute capability 9.0 or
// later. Shared memory goes by its 32-bit address, which CCCL's wrappers would derive at each use.
#pragma once

#include <cuda.h>

#include "cuda/ptx.cuh"

#if __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
#define JX_HAS_GEMM 1
#endif

namespace jx::gemm::ptx {

using cuda::ptx::SharedAddress;

// `threadIdx.x`, read anew. The compiler would otherwise work out once all that follows from it,
// for every phase of a long kernel, and run out of registers to hold that.
JX_DEVICE uint32_t FreshThreadIndex() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// True in one lane of a whole warp. The compiler then issues that lane's TMA loads without a loop.
JX_DEVICE bool ElectOne() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

JX_DEVICE void InitBarrier(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Shows TMA the barriers that this thread has initialised.
JX_DEVICE void FenceBarrierInit() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

JX_DEVICE void Arrive(uint32_t barrier, uint32_t count) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(count)
               : "memory");
}

JX_DEVICE void ArriveAndExpect(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Whether the phase of this parity is complete. The hardware waits a short while for it.
JX_DEVICE bool TryWait(uint32_t barrier, uint32_t parity) {
  uint32_t done;
  asm volatile(
      "{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;"
      "selp.u32 %0, 1, 0, done; }"
      : "=r"(done)
      : "r"(barrier), "r"(parity)
      : "memory");
  return done;
}

JX_DEVICE void PrefetchTensorMap(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// Both arguments are multiples of 16 bytes.
JX_DEVICE void PrefetchToL2(const void* address, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
}

// Lets this thread's TMA loads see the ordinary stores that it has acquired.
JX_DEVICE void FenceBeforeTma() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

JX_DEVICE void TmaLoad(uint32_t to, const CUtensorMap* map, int x, int y, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(map), "r"(x), "r"(y), "r"(barrier)
      : "memory");
}

// For bytes that are read once. They are the first to leave L2.
JX_DEVICE void TmaLoadOnce(uint32_t to, const CUtensorMap* map, const int (&at)[5],
                           uint32_t barrier) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier),
      "l"(policy)
      : "memory");
}

// Copies a vector to shared memory, or writes zeros there and reads nothing if it is not `present`.
JX_DEVICE void CopyAsync(uint32_t to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(present ? 16 : 0)
               : "memory");
}

// One arrival, made when this thread's copies so far have landed.
JX_DEVICE void ArriveAfterCopies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

JX_DEVICE void AwaitCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Lets this thread's `Wgmma` see what `CopyAsync` has written.
JX_DEVICE void FenceBeforeWgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

JX_DEVICE uint32_t LoadShared16(uint32_t address) {
  uint32_t value;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

JX_DEVICE float LoadSharedFloat(uint32_t address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

// Four 8 x 8 matrices of 16-bit elements. Each lane gives the address of one row.
template <bool kTransposed>
JX_DEVICE Vector LoadMatrices(uint32_t row) {
  Vector v;
#define JX_LDMATRIX(modifier)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3])    \
               : "r"(row)                                                                  \
               : "memory")
  if constexpr (kTransposed) {
    JX_LDMATRIX(".trans");
  } else {
    JX_LDMATRIX("");
  }
#undef JX_LDMATRIX
  return v;
}

#define JX_FOUR(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define JX_FRAGMENT "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3])
#define JX_IN_EITHER_TYPE(instruction) \
  if constexpr (kBFloat16) {           \
    instruction(".f32.bf16.bf16");     \
  } else {                             \
    instruction(".f32.f16.f16");       \
  }

// Adds the product of a warp's 16 x 16 and 16 x 8 matrices to d[0].
template <bool kBFloat16>
JX_DEVICE void Mma(float (*d)[4], const Vector& a, const uint32_t* b) {
#define JX_MMA(types)                                              \
  asm("mma.sync.aligned.m16n8k16.row.col" types                    \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : JX_FOUR(0)                                                 \
      : JX_FRAGMENT, "r"(b[0]), "r"(b[1]))
  JX_IN_EITHER_TYPE(JX_MMA)
#undef JX_MMA
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHasWgmma = true;
#else
inline constexpr bool kHasWgmma = false;
#endif

// Starts to add the product of a warpgroup's 64 x 16 matrix, in registers, and 16 of K of the rows
// at `b`, which lie 128 bytes apart in shared memory with the 128-byte swizzle.
template <bool kBFloat16, int kEights>
JX_DEVICE void Wgmma(float (&d)[kEights][4], const Vector& a, uint32_t b) {
  constexpr uint64_t kLayout = 1ull << 62 | uint64_t(1024 / 16) << 32 | 1 << 16;
  const uint64_t descriptor = kLayout | (b & 0x3ffff) >> 4;
#define JX_WGMMA_32(types)                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n32k16" types              \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}," \
               " {%16,%17,%18,%19}, %20, 1, 1, 1, 0;"                      \
               : JX_FOUR(0), JX_FOUR(1), JX_FOUR(2), JX_FOUR(3)            \
               : JX_FRAGMENT, "l"(descriptor)                              \
               : "memory")
#define JX_WGMMA_64(types)                                                               \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16" types                            \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,"    \
               "%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31},"                   \
               " {%32,%33,%34,%35}, %36, 1, 1, 1, 0;"                                    \
               : JX_FOUR(0), JX_FOUR(1), JX_FOUR(2), JX_FOUR(3), JX_FOUR(4), JX_FOUR(5), \
                 JX_FOUR(6), JX_FOUR(7)                                                  \
               : JX_FRAGMENT, "l"(descriptor)                                            \
               : "memory")
  if constexpr (kEights == 4) {
    JX_IN_EITHER_TYPE(JX_WGMMA_32)
  } else {
    JX_IN_EITHER_TYPE(JX_WGMMA_64)
  }
#undef JX_WGMMA_32
#undef JX_WGMMA_64
}

// Before the first `Wgmma` on registers that other instructions have written.
JX_DEVICE void WgmmaFence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Waits for every `Wgmma`. Naming `d` keeps the compiler from reading it sooner.
template <int kEights>
JX_DEVICE void WgmmaWait(float (&d)[kEights][4]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  JX_UNROLL
  for (int i = 0; i < kEights; i++) asm volatile("" : JX_FOUR(i)::"memory");
}

#undef JX_IN_EITHER_TYPE
#undef JX_FRAGMENT
#undef JX_FOUR

}  // namespace jx::gemm::ptx
