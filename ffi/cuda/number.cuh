// The float formats' conversions and sums, as the GPU's own instructions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/number.h"

namespace jx::cuda {

template <class Format>
struct Number : Format {};

template <>
struct Number<BFloat16> : BFloat16 {
  static JX_DEVICE uint32_t Narrow(const float* values) {
    return BitCast<uint32_t>(__floats2bfloat162_rn(values[0], values[1]));
  }
  static JX_DEVICE uint32_t AddPairs(uint32_t a, uint32_t b) {
    return BitCast<uint32_t>(__hadd2(BitCast<__nv_bfloat162>(a), BitCast<__nv_bfloat162>(b)));
  }
};

template <>
struct Number<Float16> : Float16 {
  static JX_DEVICE float Widen(Bits bits) { return __half2float(__ushort_as_half(bits)); }
  static JX_DEVICE uint32_t Narrow(const float* values) {
    return BitCast<uint32_t>(__floats2half2_rn(values[0], values[1]));
  }
  static JX_DEVICE uint32_t AddPairs(uint32_t a, uint32_t b) {
    return BitCast<uint32_t>(__hadd2(BitCast<__half2>(a), BitCast<__half2>(b)));
  }
};

}  // namespace jx::cuda
