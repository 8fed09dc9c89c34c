// FlashInfer's samplers on float32 logits, from the headers in its wheel.
#include <cuda_runtime.h>

#include <flashinfer/air_top_p.cuh>
#include <flashinfer/sampling.cuh>

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;
namespace sampling = flashinfer::sampling;

using Floats = ffi::BufferR2<ffi::F32>;

// Its radix top-k wants zeros here, and leaves zeros.
constexpr size_t kRowStatesBytes = 4 << 20;
sampling::RadixRowState* row_states;

ffi::Error ErrorOf(cudaError_t error) {
  return error ? ffi::Error::Internal(cudaGetErrorString(error)) : ffi::Error::Success();
}

// With no filter it samples from the logits. The filters take probabilities, so a softmax comes
// first, and both at once are its "joint" order. Nothing here is made deterministic, which is
// FlashInfer's faster setting.
ffi::Error Joint(cudaStream_t stream, Floats logits, ffi::BufferR2<ffi::U32> keys,
                 ffi::ResultBufferR1<ffi::S32> tokens, ffi::ResultBufferR1<ffi::PRED> valid,
                 ffi::Result<Floats> probabilities, ffi::ResultBufferR2<ffi::S32>,
                 float temperature, int32_t top_k, float top_p) {
  uint32_t rows = logits.dimensions()[0], vocab = logits.dimensions()[1];
  auto* seed = static_cast<uint64_t*>(keys.untyped_data());
  float *in = logits.typed_data(), *p = probabilities->typed_data();
  int32_t* out = tokens->typed_data();
  if (top_p >= 1) {
    return ErrorOf(sampling::SamplingFromLogits<float, int32_t>(
        in, out, nullptr, rows, vocab, false, seed, 0, nullptr, 0, stream));
  }
  if (cudaError_t error = sampling::OnlineSoftmax<float>(in, p, rows, vocab, nullptr, temperature,
                                                         nullptr, 0, true, stream)) {
    return ErrorOf(error);
  }
  if (top_k > 0) {
    return ErrorOf(sampling::TopKTopPSamplingFromProb<float, int32_t>(
        p, nullptr, nullptr, out, valid->typed_data(), nullptr, rows, top_k, top_p, vocab, false,
        seed, 0, nullptr, 0, stream));
  }
  return ErrorOf(sampling::TopPSamplingFromProb<float, int32_t>(
      p, out, valid->typed_data(), nullptr, nullptr, rows, top_p, vocab, false, seed, 0, nullptr, 0,
      stream));
}

// FlashInfer leaves these two steps to PyTorch. A warp takes a row.
__global__ void SoftmaxOfShortRows(float* values, int k, float temperature) {
  float *row = values + blockIdx.x * k, highest = -INFINITY, sum = 0;
  for (int i = threadIdx.x; i < k; i += 32) highest = fmaxf(highest, row[i]);
  for (int m = 16; m; m /= 2) highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, m));
  for (int i = threadIdx.x; i < k; i += 32) sum += row[i] = expf((row[i] - highest) / temperature);
  for (int m = 16; m; m /= 2) sum += __shfl_xor_sync(~0u, sum, m);
  for (int i = threadIdx.x; i < k; i += 32) row[i] /= sum;
}

__global__ void LookUp(int32_t* places, const int32_t* ids, int k) {
  places[blockIdx.x] = ids[blockIdx.x * k + places[blockIdx.x]];
}

// Its default order, "top_k_first": top-p among the k best alone. It is spared their sort.
ffi::Error TopKFirst(cudaStream_t stream, Floats logits, ffi::BufferR2<ffi::U32> keys,
                     ffi::ResultBufferR1<ffi::S32> tokens, ffi::ResultBufferR1<ffi::PRED> valid,
                     ffi::Result<Floats> best, ffi::ResultBufferR2<ffi::S32> ids, float temperature,
                     int32_t top_k, float top_p) {
  uint32_t rows = logits.dimensions()[0], vocab = logits.dimensions()[1];
  if (cudaError_t error = sampling::TopKDispatch<float, int32_t>(
          logits.typed_data(), ids->typed_data(), best->typed_data(), rows, top_k, vocab,
          row_states, false, false, sampling::TopKTieBreak::None, stream)) {
    return ErrorOf(error);
  }
  SoftmaxOfShortRows<<<rows, 32, 0, stream>>>(best->typed_data(), top_k, temperature);
  if (cudaError_t error = sampling::TopPSamplingFromProb<float, int32_t>(
          best->typed_data(), tokens->typed_data(), valid->typed_data(), nullptr, nullptr, rows,
          top_p, top_k, false, static_cast<uint64_t*>(keys.untyped_data()), 0, nullptr, 0,
          stream)) {
    return ErrorOf(error);
  }
  LookUp<<<rows, 1, 0, stream>>>(tokens->typed_data(), ids->typed_data(), top_k);
  return ErrorOf(cudaGetLastError());
}

// Its chain sampling takes probabilities that are already filtered. Those of the logits and of the
// draft logits lie side by side here, so that each filter is one call. `spare` is as large again,
// and `workspace` is for its top-p.
ffi::Error Verify(cudaStream_t stream, ffi::BufferR3<ffi::F32> logits,
                  ffi::BufferR3<ffi::F32> draft_logits, ffi::BufferR2<ffi::S32> drafts,
                  ffi::BufferR3<ffi::U32> keys, ffi::ResultBufferR2<ffi::S32> tokens,
                  ffi::ResultBufferR2<ffi::S32> counts, ffi::Result<Floats> probabilities,
                  ffi::Result<Floats> spare, ffi::Result<Floats> workspace, float temperature,
                  int32_t top_k, float top_p) {
  const uint32_t requests = drafts.dimensions()[0], length = drafts.dimensions()[1];
  const uint32_t vocab = logits.dimensions()[2], drafted = requests * length;
  const uint32_t rows = requests + 2 * drafted;
  const size_t drafted_at = logits.element_count();
  float *p = probabilities->typed_data(), *other = spare->typed_data();
  cudaError_t error =
      sampling::OnlineSoftmax<float>(logits.typed_data(), p, rows - drafted, vocab, nullptr,
                                     temperature, nullptr, 0, true, stream);
  if (!error) {
    error = sampling::OnlineSoftmax<float>(draft_logits.typed_data(), p + drafted_at, drafted,
                                           vocab, nullptr, temperature, nullptr, 0, true, stream);
  }
  if (!error && top_k > 0) {
    error = sampling::RadixTopKRenormProbMultiCTA<float, int32_t>(p, other, nullptr, rows, top_k,
                                                                  vocab, row_states, false, stream);
    std::swap(p, other);
  }
  if (!error && top_p < 1) {
    error = sampling::air_top_p::AirTopPRenormProb<false, float>(
        p, other, nullptr, rows, top_p, vocab, workspace->typed_data(), stream);
    std::swap(p, other);
  }
  if (error) return ErrorOf(error);
  return ErrorOf(sampling::ChainSpeculativeSampling<float, int32_t>(
      p + drafted_at, drafts.typed_data(), p, tokens->typed_data(), counts->typed_data(),
      counts->typed_data() + requests, requests, length, vocab, false,
      static_cast<uint64_t*>(keys.untyped_data()), 0, nullptr, 0, stream));
}

auto VerifyBinding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .Arg<ffi::BufferR3<ffi::F32>>()
      .Arg<ffi::BufferR3<ffi::F32>>()
      .Arg<ffi::BufferR2<ffi::S32>>()
      .Arg<ffi::BufferR3<ffi::U32>>()
      .Ret<ffi::BufferR2<ffi::S32>>()
      .Ret<ffi::BufferR2<ffi::S32>>()
      .Ret<Floats>()
      .Ret<Floats>()
      .Ret<Floats>()
      .Attr<float>("temperature")
      .Attr<int32_t>("top_k")
      .Attr<float>("top_p");
}

auto Binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .Arg<Floats>()
      .Arg<ffi::BufferR2<ffi::U32>>()
      .Ret<ffi::BufferR1<ffi::S32>>()
      .Ret<ffi::BufferR1<ffi::PRED>>()
      .Ret<Floats>()
      .Ret<ffi::BufferR2<ffi::S32>>()
      .Attr<float>("temperature")
      .Attr<int32_t>("top_k")
      .Attr<float>("top_p");
}

}  // namespace

extern "C" int allocate() {
  if (cudaError_t error = cudaMalloc(&row_states, kRowStatesBytes)) return error;
  if (cudaError_t error = cudaMemset(row_states, 0, kRowStatesBytes)) return error;
  return cudaDeviceSynchronize();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(joint, Joint, Binding(), {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(top_k_first, TopKFirst, Binding(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(verify, Verify, VerifyBinding(), {ffi::Traits::kCmdBufferCompatible});
