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
  static float Widen(Bits bits) {
    uint32_t fields = bits & 0x7fff;
    if (fields > 0x7c00) return NaN();
    float magnitude = fields == 0x7c00 ? INFINITY : WidenMagnitude<10, 15>(fields);
    return bits >> 15 ? -magnitude : magnitude;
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
