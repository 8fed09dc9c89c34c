// FlashInfer's fused all-reduce, from the headers in its wheel: float32 sums, no dependent launch.
#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include "all_reduce_peer.cuh"

// FlashInfer sizes its grid from the runtime's SM count, and needs all of it resident.
// On the split GPU only the driver's count is one device's share.
static int sm_count;
static cudaError_t ShareAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (attribute != cudaDevAttrMultiProcessorCount)
    return cudaDeviceGetAttribute(value, attribute, device);
  *value = sm_count;
  return cudaSuccess;
}
#define cudaDeviceGetAttribute ShareAttribute
#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>
#undef cudaDeviceGetAttribute

namespace {

namespace fusion = flashinfer::trtllm_allreduce_fusion;
using T = __nv_bfloat16;
constexpr auto kPattern = fusion::AllReduceFusionPattern::kARResidualRMSNorm;

// For each rank, on its device: every rank's two-shot buffer, every rank's barrier flags, every
// rank's three one-shot buffers, and then its own five control words.
void** tables[kMaxRanks];

template <typename Action>
cudaError_t WithRanks(int ranks, Action action) {
  if (ranks == 2) return action(std::integral_constant<int, 2>());
  if (ranks == 4) return action(std::integral_constant<int, 4>());
  if (ranks == 8) return action(std::integral_constant<int, 8>());
  return cudaErrorInvalidValue;
}

cudaError_t Launch(const Call& call) {
  fusion::AllReduceFusionParams<T> params{};
  params.nranks = call.ranks;
  params.rank = call.rank;
  params.size = call.tokens * call.hidden;
  params.hidden_dim = call.hidden;
  params.workspace = tables[call.rank];
  params.allreduce_in = call.x;
  params.residual_in = call.residual;
  params.residual_out = call.summed;
  params.norm_out = call.normed;
  params.rms_gamma = call.weight;
  params.rms_eps = 1e-6f;
  params.use_oneshot = call.one_shot;
  params.stream = call.stream;
  params.pattern = kPattern;
  return WithRanks(call.ranks, [&](auto ranks) {
    return fusion::allreduce_fusion_kernel_launcher<kPattern, T, decltype(ranks)::value, true>(
        params, /*launch_with_pdl=*/false);
  });
}

template <int kRanks>
cudaError_t PreloadKernels() {
  RETURN_IF_FAILED(
      Preload(fusion::allreduce_fusion_kernel_oneshot_lamport<kPattern, T, kRanks, true, true>));
  return Preload(fusion::allreduce_fusion_kernel_twoshot_sync<kPattern, T, kRanks, true>);
}

__global__ void Fill(unsigned* words, size_t count, unsigned value) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    words[i] = value;
}

cudaError_t AllocateFilled(void** address, size_t bytes, unsigned word) {
  RETURN_IF_FAILED(cudaMalloc(address, bytes));
  Fill<<<256, 1024>>>(static_cast<unsigned*>(*address), bytes / 4, word);
  return cudaGetLastError();
}

template <typename Element>
cudaError_t Upload(void** address, const Element* host, int count) {
  RETURN_IF_FAILED(cudaMalloc(address, count * sizeof(Element)));
  return cudaMemcpy(*address, host, count * sizeof(Element), cudaMemcpyHostToDevice);
}

cudaError_t ReadSmCount() {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  auto get = reinterpret_cast<decltype(&cuDeviceGet)>(dlsym(driver, "cuDeviceGet"));
  auto read =
      reinterpret_cast<decltype(&cuDeviceGetAttribute)>(dlsym(driver, "cuDeviceGetAttribute"));
  CUdevice device;
  bool failed =
      get(&device, 0) || read(&sm_count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
  return failed ? cudaErrorUnknown : cudaSuccess;
}

}  // namespace

// For messages of up to the given sizes, in MiB. Returns a cudaError_t.
extern "C" int allocate(int ranks, int one_shot_mib, int two_shot_mib) {
  constexpr unsigned kNotWritten = 0x80000000u;
  const size_t one_shot_bytes = size_t(ranks) * one_shot_mib << 20;
  const int control[] = {0, 0, 0, int(one_shot_bytes), 0};
  void* table[3 * kMaxRanks + 1];
  RETURN_IF_FAILED(ReadSmCount());
  for (int rank = 0; rank < ranks; rank++) {
    RETURN_IF_FAILED(UseDeviceOf(rank, ranks));
    RETURN_IF_FAILED(AllocateFilled(&table[rank], size_t(2) * two_shot_mib << 20, 0));
    RETURN_IF_FAILED(
        AllocateFilled(&table[ranks + rank], ranks * fusion::details::kBarrierFlagCount * 4, 0));
    RETURN_IF_FAILED(AllocateFilled(&table[2 * ranks + rank], 3 * one_shot_bytes, kNotWritten));
    RETURN_IF_FAILED(WithRanks(ranks, [](auto n) { return PreloadKernels<decltype(n)::value>(); }));
  }
  for (int rank = 0; rank < ranks; rank++) {
    RETURN_IF_FAILED(UseDeviceOf(rank, ranks));
    RETURN_IF_FAILED(Upload(&table[3 * ranks], control, 5));
    RETURN_IF_FAILED(Upload(reinterpret_cast<void**>(&tables[rank]), table, 3 * ranks + 1));
    RETURN_IF_FAILED(cudaDeviceSynchronize());
  }
  return cudaSuccess;
}
