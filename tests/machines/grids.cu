// Prints the grids that the all-reduce chooses on a GPU that is not there. NVIDIA's occupancy
// calculator answers in place of the runtime, and nothing is launched.
//
// Usage: grids CAPABILITY SHARED_KIB THREADS, with the last two for one SM.
#include <cuda_occupancy.h>

#include <cstdio>

#include "cpu/device.h"
#include "cuda/all_reduce/launch.cuh"
#include "cuda/launch.cu"

constexpr int kSms = 10;
cudaOccDeviceProp properties;
int queries, blocks;

extern "C" cudaError_t __wrap_cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* fit, const void*,
                                                                            int threads,
                                                                            size_t shared_bytes) {
  cudaOccFuncAttributes kernel;
  kernel.maxThreadsPerBlock = jx::all_reduce::kPipelinedThreads;
  kernel.numRegs = 128;  // All that the launch bounds allow.
  kernel.sharedSizeBytes = sizeof(jx::cuda::RowTeam<4, false, false>::Shared);
  kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
  kernel.maxDynamicSharedSizeBytes = properties.sharedMemPerBlockOptin - kernel.sharedSizeBytes;
  const cudaOccDeviceState state;
  cudaOccResult result;
  queries++;
  if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &properties, &kernel, &state, threads,
                                              shared_bytes)) {
    return cudaErrorInvalidValue;
  }
  *fit = result.activeBlocksPerMultiprocessor;
  return cudaSuccess;
}

extern "C" cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*,
                                                  void**) {
  blocks = config->gridDim.x;
  return cudaSuccess;
}

struct Gpu : jx::cpu::Device {
  explicit Gpu(int capability) : Device(0) {
    capability_ = capability;
    sm_count_ = kSms;
  }
};

int main(int, char** given) {
  using namespace jx::all_reduce;
  const Gpu gpu(atoi(given[1]));
  properties.computeMajor = gpu.capability() / 10;
  properties.computeMinor = gpu.capability() % 10;
  properties.sharedMemPerMultiprocessor = atoi(given[2]) << 10;
  properties.maxThreadsPerMultiprocessor = atoi(given[3]);
  properties.reservedSharedMemPerBlock = 1 << 10;
  properties.sharedMemPerBlockOptin = properties.sharedMemPerMultiprocessor - (1 << 10);
  properties.sharedMemPerBlock = 48 << 10;
  properties.regsPerBlock = properties.regsPerMultiprocessor = 64 << 10;
  properties.maxThreadsPerBlock = 1024;
  properties.warpSize = 32;
  properties.numSms = kSms;

  Arguments arguments{};
  arguments.rows = 24 * kSms;  // Every grid that is expected divides it.
  for (int hidden : {2048, 4096, 8192, 16384, 2048}) {
    const int chunks = hidden / jx::BFloat16::kPerVector / kChunk;
    LaunchPipelined<jx::cuda::Number<jx::BFloat16>, StaticConfig<2, false>, QuantMode::kNone>(
        {{gpu}}, arguments, chunks);
    printf("%d ", blocks / kSms);
  }
  printf("%d\n", queries);
}
