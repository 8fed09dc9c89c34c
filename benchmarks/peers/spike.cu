// A bare Lamport one-shot all-reduce + residual + RMSNorm in bf16, one block a token. It checks
// nothing, so the gap to it is what jax_ext's checks and generality cost.
#include <cuda_bf16.h>

#include "all_reduce_peer.cuh"

namespace {

constexpr int kMaxTokens = 128, kMaxVectors = 1024;
constexpr unsigned kSentinel = ~0u;  // A NaN in f32, f16 and bf16 alike, so -0.0 stays a value.
constexpr unsigned long long kTimeoutNs = 500'000'000;

struct Inbox {
  uint4 slots[2][kMaxRanks][kMaxTokens][kMaxVectors];
  unsigned epoch[kMaxTokens];
  unsigned timeouts;
};
struct Group {
  Inbox* inbox[kMaxRanks];
};
Group inboxes;

__device__ unsigned long long Now() {
  unsigned long long ns;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(ns));
  return ns;
}
__device__ uint4 Peek(const uint4* p) {
  uint4 v;
  asm volatile("ld.relaxed.sys.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(p)
               : "memory");
  return v;
}
__device__ void Send(uint4* p, uint4 v) {
  asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(p), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}
__device__ void Add(float* sum, uint4 v) {
  unsigned words[4] = {v.x, v.y, v.z, v.w};
  for (int i = 0; i < 4; i++) {
    sum[2 * i] += __uint_as_float(words[i] << 16);
    sum[2 * i + 1] += __uint_as_float(words[i] & 0xffff0000u);
  }
}
__device__ uint4 Round(const float* f) {
  uint4 out;
  for (int i = 0; i < 4; i++)
    reinterpret_cast<__nv_bfloat162*>(&out)[i] = __floats2bfloat162_rn(f[2 * i], f[2 * i + 1]);
  return out;
}
__device__ float WarpSum(float v) {
  for (int lanes = 16; lanes; lanes /= 2) v += __shfl_xor_sync(~0u, v, lanes);
  return v;
}

template <int kRanks>
__global__ void Fused(const __grid_constant__ Group group, int rank, const uint4* x,
                      const uint4* residual, const uint4* weight, uint4* normed, uint4* summed) {
  int token = blockIdx.x, column = threadIdx.x, at = token * blockDim.x + column;
  Inbox* own = group.inbox[rank];
  uint4 mine = x[at], skip = residual[at], norm_weight = weight[column];
  unsigned epoch = own->epoch[token], failed = own->timeouts, side = epoch % 2;
  for (unsigned* word : {&mine.x, &mine.y, &mine.z, &mine.w})
    if (*word == kSentinel) *word = 0x7fff7fffu;
  for (int peer = 0; peer < kRanks; peer++)
    if (peer != rank) Send(&group.inbox[peer]->slots[side][rank][token][column], mine);

  uint4 partials[kRanks];
  unsigned long long start = 0;
  for (unsigned spins = 1;; spins++) {
    bool missing = false;
#pragma unroll
    for (int peer = 0; peer < kRanks; peer++) {
      uint4 v = partials[peer] = peer == rank ? mine : Peek(&own->slots[side][peer][token][column]);
      missing |= v.x == kSentinel || v.y == kSentinel || v.z == kSentinel || v.w == kSentinel;
    }
    if (!missing || failed) break;
    if (spins % 256) continue;
    if (!start) start = Now();
    if (Now() - start > kTimeoutNs) {
      atomicAdd(&own->timeouts, 1);
      break;
    }
  }

  float sum[8] = {}, scale[8] = {}, squares = 0;
#pragma unroll
  for (int peer = 0; peer < kRanks; peer++) {
    Add(sum, partials[peer]);
    if (peer != rank)
      own->slots[side][peer][token][column] = {kSentinel, kSentinel, kSentinel, kSentinel};
  }
  Add(sum, skip);
  summed[at] = Round(sum);
  for (float v : sum) squares += v * v;
  __shared__ float warps[32];
  squares = WarpSum(squares);
  if (column % 32 == 0) warps[column / 32] = squares;
  __syncthreads();
  squares = WarpSum(column % 32 < blockDim.x / 32 ? warps[column % 32] : 0);
  float inverse = rsqrtf(squares / (blockDim.x * 8) + 1e-6f);
  Add(scale, norm_weight);
  for (int i = 0; i < 8; i++) sum[i] *= inverse * scale[i];
  normed[at] = Round(sum);
  if (column == 0) own->epoch[token] = epoch + 1;
}

auto* Kernel(int ranks) { return ranks == 2 ? Fused<2> : ranks == 4 ? Fused<4> : Fused<8>; }

cudaError_t Launch(const Call& call) {
  auto vectors = [](void* buffer) { return static_cast<uint4*>(buffer); };
  Kernel(call.ranks)<<<call.tokens, call.hidden / 8, 0, call.stream>>>(
      inboxes, call.rank, vectors(call.x), vectors(call.residual), vectors(call.weight),
      vectors(call.normed), vectors(call.summed));
  return cudaGetLastError();
}

}  // namespace

// Returns a cudaError_t.
extern "C" int allocate(int ranks) {
  for (int rank = 0; rank < ranks; rank++) {
    Inbox*& inbox = inboxes.inbox[rank];
    RETURN_IF_FAILED(UseDeviceOf(rank, ranks));
    RETURN_IF_FAILED(cudaMalloc(&inbox, sizeof(Inbox)));
    RETURN_IF_FAILED(cudaMemset(inbox, 0, sizeof(Inbox)));
    RETURN_IF_FAILED(cudaMemset(inbox->slots, 0xff, sizeof(inbox->slots)));
    RETURN_IF_FAILED(Preload(Kernel(ranks)));
    RETURN_IF_FAILED(cudaDeviceSynchronize());
  }
  return cudaSuccess;
}
