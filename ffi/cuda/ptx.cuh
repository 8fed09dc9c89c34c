// All PTX: from CCCL where that gives the same machine code, and otherwise inline, with the reason.
// Memory operations are named by their ordering and scope.
#pragma once

#include <cuda/ptx>

#include "core/portable.h"

namespace jx::cuda::ptx {

namespace cccl = ::cuda::ptx;

// These accesses are inline because `cuda::atomic_ref` cannot name the global space. It makes
// generic ones (LD for LDG), and for an add a test of the space. Nor has it vectors or predicates.
JX_DEVICE uint32_t LoadRelaxedSystem(const uint32_t* from) {
  uint32_t value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

JX_DEVICE uint64_t LoadRelaxedSystem(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

// Each word is atomic. The vector as a whole is not.
JX_DEVICE void LoadRelaxedSystemIf(bool wanted, const Vector* from, Vector& v) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.u32 wanted, %5, 0;"
      "@wanted ld.relaxed.sys.global.v4.u32 {%0,%1,%2,%3}, [%4]; }"
      : "+r"(v.words[0]), "+r"(v.words[1]), "+r"(v.words[2]), "+r"(v.words[3])
      : "l"(from), "r"(uint32_t(wanted))
      : "memory");
}

JX_DEVICE void StoreRelaxedSystem(uint32_t* to, uint32_t value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

JX_DEVICE void StoreRelaxedSystem(uint64_t* to, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

JX_DEVICE void StoreRelaxedSystemIf(bool wanted, Vector* to, const Vector& v) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.u32 wanted, %5, 0;"
      "@wanted st.relaxed.sys.global.v4.u32 [%0], {%1,%2,%3,%4}; }" ::"l"(to),
      "r"(v.words[0]), "r"(v.words[1]), "r"(v.words[2]), "r"(v.words[3]), "r"(uint32_t(wanted))
      : "memory");
}

JX_DEVICE uint32_t LoadAcquireSystem(const uint32_t* from) {
  uint32_t value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

JX_DEVICE void StoreReleaseSystem(uint32_t* to, uint32_t value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

JX_DEVICE uint32_t CompareAndSwapAcqRelSystem(uint32_t* at, uint32_t expected, uint32_t desired) {
  uint32_t old;
  asm volatile("atom.acq_rel.sys.global.cas.b32 %0, [%1], %2, %3;"
               : "=r"(old)
               : "l"(at), "r"(expected), "r"(desired)
               : "memory");
  return old;
}

JX_DEVICE void AddRelaxedDevice(uint64_t* to, uint64_t value) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

JX_DEVICE void FenceSequentialSystem() { cccl::fence(cccl::sem_sc, cccl::scope_sys); }

// No instruction: they hide from the compiler where a value came from.
template <class T>
JX_DEVICE T* Opaque(T* address) {
  asm volatile("" : "+l"(address));
  return address;
}

JX_DEVICE int Opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

JX_DEVICE uint64_t Nanoseconds() { return cccl::get_sreg_globaltimer(); }

// Clusters. Below capability 90 these are never reached.
#if __CUDA_ARCH__ >= 900
#define JX_WITH_CLUSTERS(...) __VA_ARGS__
#else
#define JX_WITH_CLUSTERS(...) __trap()
#endif

// A barrier of so many threads, in whole warps. It is the aligned form, which first joins a warp
// that a wait has split, as `__syncthreads` does. With `barrier.sync` such a warp stays split, and
// on an H200 with CUDA 13.0 half of it was left behind at its second barrier.
JX_DEVICE void NamedBarrier(uint32_t name, uint32_t threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

JX_DEVICE uint32_t SharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A barrier in shared memory opens, once, when it has been told how many bytes to expect and they
// have been sent to it, in either order.
JX_DEVICE void MakeBarrierReleaseCluster(uint64_t* barrier) {
  JX_WITH_CLUSTERS(cccl::mbarrier_init(barrier, 1));
  JX_WITH_CLUSTERS(cccl::fence_mbarrier_init(cccl::sem_release, cccl::scope_cluster));
}

// Inline, because CUDA 12.8's CCCL has only the form that releases.
JX_DEVICE void ExpectBytes(uint64_t* barrier, uint32_t bytes) {
  JX_WITH_CLUSTERS(
      asm volatile("mbarrier.arrive.expect_tx.relaxed.cluster.shared::cta.b64 _, [%0], %1;" ::"r"(
                       SharedAddress(barrier)),
                   "r"(bytes) : "memory"));
}

JX_DEVICE void ArriveRelaxedCluster() {
  JX_WITH_CLUSTERS(cccl::barrier_cluster_arrive(cccl::sem_relaxed));
}

JX_DEVICE void WaitAcquireCluster() { JX_WITH_CLUSTERS(cccl::barrier_cluster_wait()); }

// Stores to the shared memory of another block of the cluster, and counts it on that block's
// barrier. Inline, because CCCL has no `mapa`.
JX_DEVICE void SendCluster(uint32_t block, void* to, uint64_t value, uint64_t* barrier) {
  JX_WITH_CLUSTERS(asm volatile(
      "{ .reg .u32 to, barrier;"
      "mapa.shared::cluster.u32 to, %0, %2;"
      "mapa.shared::cluster.u32 barrier, %1, %2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u64 [to], %3, [barrier]; }" ::"r"(
          SharedAddress(to)),
      "r"(SharedAddress(barrier)), "r"(block), "l"(value) : "memory"));
}

// Inline, because with CCCL's the compiler lays out the loop that waits, and what follows it,
// differently.
JX_DEVICE bool HasOpenedAcquireCluster(uint64_t* barrier) {
  uint32_t open = 0;
  JX_WITH_CLUSTERS(asm volatile(
      "{ .reg .pred open;"
      "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 open, [%1], 0;"
      "selp.u32 %0, 1, 0, open; }" : "=r"(open) : "r"(SharedAddress(barrier)) : "memory"));
  return open;
}

// The rest is inline because CCCL has none of these instructions.

// One instruction each. Subnormals count as zero.
JX_DEVICE float Exp2Approximate(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

JX_DEVICE float Log2Approximate(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

JX_DEVICE float MaxOrNaN(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The 128 bytes here may become anything, and need never be written back to memory.
JX_DEVICE void DiscardLine(void* address) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
}

JX_DEVICE void PrefetchToL1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

JX_DEVICE void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The two halves of `Grid::starts_early`.
JX_DEVICE void LetNextKernelStart() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

JX_DEVICE void AwaitLastKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace jx::cuda::ptx
