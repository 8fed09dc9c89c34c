// What a bf16 all-reduce + residual + RMSNorm kernel needs to be called from the benchmark: memory
// on every rank, and an FFI handler. The including file defines Launch and the C function allocate.
// Rank r is CUDA device r.
#pragma once

#include <cuda_runtime.h>

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "xla/ffi/api/ffi.h"

#define RETURN_IF_FAILED(call) \
  if (cudaError_t failure = (call)) return failure

namespace {

namespace ffi = xla::ffi;

constexpr int kMaxRanks = 8;

struct Call {
  cudaStream_t stream;
  int rank, ranks, tokens, hidden;
  bool one_shot;
  void *x, *residual, *weight, *normed, *summed;
};

cudaError_t Launch(const Call& call);

// Makes the rank's GPU current, with access to the others'. On the split GPU the runtime sees one.
cudaError_t UseDeviceOf(int rank, int ranks) {
  int devices;
  RETURN_IF_FAILED(cudaGetDeviceCount(&devices));
  RETURN_IF_FAILED(cudaSetDevice(rank % devices));
  for (int peer = 0; devices > 1 && peer < ranks; peer++) {
    if (peer == rank) continue;
    cudaError_t error = cudaDeviceEnablePeerAccess(peer, 0);
    if (error && error != cudaErrorPeerAccessAlreadyEnabled) return error;
    cudaGetLastError();
  }
  return cudaSuccess;
}

template <typename Kernel>
cudaError_t Preload(Kernel* kernel) {
  cudaFuncAttributes unused;
  return cudaFuncGetAttributes(&unused, kernel);
}

// One per call site of a compiled program. No rank launches a waiting kernel until every rank has
// loaded that program, because loading blocks behind a kernel that waits.
struct FirstRun {
  static ffi::TypeId id;
  std::mutex mutex;
  std::condition_variable changed;
  unsigned arrived = 0;

  bool Rendezvous(int rank, int ranks) {
    std::unique_lock lock(mutex);
    arrived |= 1u << rank;
    changed.notify_all();
    return changed.wait_for(lock, std::chrono::seconds(10),
                            [&] { return arrived + 1 == 1u << ranks; });
  }
};
ffi::TypeId FirstRun::id = {};

ffi::ErrorOr<std::unique_ptr<FirstRun>> Create() { return std::make_unique<FirstRun>(); }

ffi::Error Run(cudaStream_t stream, int32_t rank, FirstRun* first, ffi::AnyBuffer x,
               ffi::AnyBuffer residual, ffi::AnyBuffer weight, ffi::Result<ffi::AnyBuffer> normed,
               ffi::Result<ffi::AnyBuffer> summed, int64_t ranks, int64_t shots) try {
  if (!first->Rendezvous(rank, ranks))
    return ffi::Error::Internal("a rank never reached the first run");
  cudaError_t error =
      Launch({stream, rank, int(ranks), int(x.dimensions()[0]), int(x.dimensions()[1]), shots == 1,
              x.untyped_data(), residual.untyped_data(), weight.untyped_data(),
              normed->untyped_data(), summed->untyped_data()});
  return error ? ffi::Error::Internal(cudaGetErrorString(error)) : ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(error.what());
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(Instantiate, Create, ffi::Ffi::BindInstantiate(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(Execute, Run,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Ctx<ffi::DeviceOrdinal>()
                                  .Ctx<ffi::State<FirstRun>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<int64_t>("ranks")
                                  .Attr<int64_t>("shots"),
                              {ffi::Traits::kCmdBufferCompatible});

extern "C" {
void* first_run_id() { return &FirstRun::id; }
void* first_run_info() {
  static auto info = ffi::MakeTypeInfo<FirstRun>();
  return &info;
}
}
