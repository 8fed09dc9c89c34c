// The last step of the epilogue: scales and quantised values for one vector of a normalised row.
#pragma once

#include <cfloat>

#include "core/all_reduce/arguments.h"
#include "core/block.h"

namespace jx::all_reduce {

// Magnitudes are compared as bits, so that a NaN wins.
JX_DEVICE uint32_t MagnitudeBits(float value) { return BitCast<uint32_t>(value) & 0x7fffffff; }

template <class T>
JX_DEVICE uint32_t LargestMagnitude(const Floats<T>& values) {
  uint32_t largest = 0;
  JX_UNROLL
  for (float value : values.values) largest = Max(largest, MagnitudeBits(value));
  return largest;
}

// As `Block::ToE4m3`: the quantised values of two values, the first in the low bits. Both round to
// nearest even and saturate.
JX_DEVICE uint32_t ToInt8(float first, float second) {
  auto one = [](float value) {
    // Adding 1.5 * 2^23 leaves the rounded integer in the low bits.
    float clamped = value != value ? 0 : fminf(fmaxf(value, -127.0f), 127.0f);
    return BitCast<uint32_t>(clamped + 0x1.8p23f) & 0xff;
  };
  return one(first) | one(second) << 8;
}

JX_DEVICE uint32_t ToE2m1(float first, float second) {
  auto one = [](float value) {
    return BitCast<uint32_t>(value) >> 31 << 3 | NarrowMagnitude<1, 1>(fminf(fabsf(value), 6.0f));
  };
  return one(first) | one(second) << 4;
}

// `value / divisor`, correctly rounded if all is finite: one correction of the product with a
// correctly rounded reciprocal does that, at a third of the cost.
JX_DEVICE float Divide(float value, float divisor, float reciprocal) {
  const float quotient = value * reciprocal;
  return fmaf(-fmaf(quotient, divisor, -value), reciprocal, quotient);
}

// The exponent field of the least power of two that is not below the magnitude.
JX_DEVICE uint32_t ExponentAbove(float value) { return (MagnitudeBits(value) + 0x7fffff) >> 23; }

// A group's scale: what its values are divided by, and what is stored for it.
struct Scale {
  float divisor;
  uint32_t stored;
};

// `largest` is the group's largest magnitude. A given scale needs only to know if that is NaN.
template <BlockLike Block>
JX_DEVICE Scale ScaleOf(const QuantParams& quant, int64_t row, float largest) {
  float given =
      quant.scale.data ? LoadElement<Float32>(quant.scale.data, row * quant.scale.stride) : 1;
  if (!(given >= FLT_MIN && given <= FLT_MAX) || largest != largest) given = NaN();
  if (quant.format == Format::kNvFp4) {
    uint32_t code = Max(Block::ToE4m3(largest / 6 / given, 0) & 0x7f, 1u);
    return {WidenMagnitude<3, 7>(code) * given, code};
  }
  float scale = given;
  if (!quant.scale.data) {
    const bool int8 = quant.format == Format::kInt8;
    scale = Divide(largest, int8 ? 127 : 448, int8 ? 1.0f / 127 : 1.0f / 448);
    scale = Max(scale, FLT_MIN);
    if (quant.power_of_two) scale = BitCast<float>(ExponentAbove(scale) << 23);
    scale = largest <= FLT_MAX ? scale : largest;
  }
  if (quant.format != Format::kMxFp8) return {scale, BitCast<uint32_t>(scale)};
  uint32_t exponent = Min(ExponentAbove(scale), 255u);
  return {exponent == 255 ? NaN() : BitCast<float>(exponent << 23), exponent};
}

JX_DEVICE void StoreScale(const QuantParams& quant, int64_t group, const Scale& scale) {
  if (quant.scale_bytes() == 4) {
    reinterpret_cast<uint32_t*>(quant.scales)[group] = scale.stored;
  } else {
    reinterpret_cast<uint8_t*>(quant.scales)[group] = scale.stored;
  }
}

// A vector's quantised values, packed from the low bits up.
template <BlockLike Block, NumberLike T>
JX_DEVICE uint64_t Encode(const QuantParams& quant, Floats<T> values, const Scale& scale) {
  const float reciprocal = 1 / scale.divisor, divisor = fminf(scale.divisor, FLT_MAX);
  // Under a computed fp8 scale no quotient overflows. Any other may, and then saturates.
  const bool bounded = !quant.scale.data && quant.format == Format::kFp8;
  JX_UNROLL
  for (float& value : values.values) {
    const float rough = value * reciprocal;
    value = bounded || fabsf(rough) < 1024 ? Divide(value, divisor, reciprocal) : rough;
  }
  auto pack = [&](int bits, auto pair) {
    uint64_t quantised = 0;
    JX_UNROLL
    for (int i = 0; i < T::kPerVector; i += 2) {
      quantised |= uint64_t(pair(values[i], values[i + 1])) << bits * i;
    }
    return quantised;
  };
  if (quant.format == Format::kInt8) return pack(8, [](float x, float y) { return ToInt8(x, y); });
  if (quant.format == Format::kNvFp4) return pack(4, [](float x, float y) { return ToE2m1(x, y); });
  return pack(8, [](float x, float y) { return Block::ToE4m3(x, y); });
}

}  // namespace jx::all_reduce
