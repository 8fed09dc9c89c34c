#include <map>
#include <tuple>

#include "cuda/launch.h"
#include "cuda/occupancy.h"

namespace jx::cuda {
namespace {

std::vector<const void*>& kernels() {
  static auto& all = *new std::vector<const void*>;
  return all;
}

const char* Remedy(cudaError_t error) {
  switch (error) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion:  // There is only PTX, which this driver cannot compile.
      return "; reinstall jax_ext with CUDAARCHS set to this GPU's architecture";
    case cudaErrorInsufficientDriver:
    case cudaErrorCallRequiresNewerDriver:
      return "; install a newer NVIDIA driver, or reinstall jax_ext with an older CUDA compiler";
    default:
      return "";
  }
}

void Check(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string(doing) + ": " + cudaGetErrorString(error) + Remedy(error));
}

}  // namespace

bool HasHopperFeatures(const Context& context) {
  for (int architecture : {__CUDA_ARCH_LIST__}) {
    if (architecture >= 900 && architecture / 100 == context.device.capability() / 10) return true;
  }
  return false;
}

bool RegisterKernel(const void* kernel) {
  kernels().push_back(kernel);
  return true;
}

void LoadRegisteredKernels(int max_shared_bytes) {
  for (const void* kernel : kernels()) {
    cudaFuncAttributes facts;
    Check(cudaFuncGetAttributes(&facts, kernel), "loading a kernel");
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               max_shared_bytes - facts.sharedSizeBytes),
          "allowing a kernel its shared memory");
  }
}

int BlocksThatFit(const void* kernel, const Context& context, int wanted, unsigned threads,
                  size_t shared_bytes) {
  thread_local std::map<std::tuple<const void*, int, unsigned, size_t>, int> known;
  int& blocks = known[{kernel, context.device.capability(), threads, shared_bytes}];
  if (!blocks) {
    Check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes),
          "finding a kernel's occupancy");
  }
  return Max(1, Min(blocks, wanted));
}

void LaunchKernel(const void* kernel, const Grid& grid, void** arguments, cudaStream_t stream) {
  cudaLaunchAttribute attributes[2]{};
  unsigned count = 0;
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {grid.cluster, 1, 1};
  }
  if (grid.starts_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  cudaLaunchConfig_t config{grid.blocks, grid.threads, grid.shared_bytes,
                            stream,      attributes,   count};
  Check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace jx::cuda
