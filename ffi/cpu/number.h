// The float formats' conversions, in integer arithmetic. They give the bits that a GPU's do.
#pragma once

#include "core/number.h"

namespace jx::cpu {

template <class Format>
struct Number : Format {};

template <>
struct Number<BFloat16> : BFloat16 {
  static uint32_t Narrow(const float* values) {
    auto one = [](float value) {
      uint32_t bits = BitCast<uint32_t>(value);
      return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return one(values[0]) | one(values[1]) << 16;
  }
};

template <>
struct Number<Float16> : Float16 {
  // In whole words and with no branch, so that loops of it are vectorised.
  static float Widen(uint32_t bits) {
    const int fields = bits & 0x7fff;
    const uint32_t small = BitCast<uint32_t>(fields * 0x1p-24f);
    const uint32_t large = (fields << 13) + (fields == 0x7c00 ? 224 << 23 : 112 << 23);
    const uint32_t value = (fields < 0x400 ? small : large) | (bits & 0x8000) << 16;
    return BitCast<float>(fields > 0x7c00 ? BitCast<uint32_t>(NaN()) : value);
  }
  static uint32_t Narrow(const float* values) {
    auto one = [](float value) {
      uint32_t sign = BitCast<uint32_t>(value) >> 31 << 15;
      return value != value ? 0x7fff : sign | Min(NarrowMagnitude<10, 15>(fabsf(value)), 0x7c00u);
    };
    return one(values[0]) | one(values[1]) << 16;
  }
};

}  // namespace jx::cpu
