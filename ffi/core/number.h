// The float types that ops compute on, and their conversions to and from float32.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/portable.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace jx {

JX_HOST_DEVICE float NaN() { return BitCast<float>(0x7fffffffu); }

// Rounds a magnitude to nearest even in a format narrower than float32, and returns its exponent
// and mantissa fields. The caller deals with NaN, the sign and overflow.
template <int kMantissa, int kBias>
JX_HOST_DEVICE uint32_t NarrowMagnitude(float magnitude) {
  constexpr uint32_t kDropped = 23 - kMantissa, kSmallestNormal = (128 - kBias) << 23;
  uint32_t bits = BitCast<uint32_t>(magnitude);
  if (bits < kSmallestNormal) {
    // The adder rounds: this number's last place is the format's subnormal step.
    constexpr uint32_t kAnchor = kSmallestNormal + (kDropped << 23);
    return BitCast<uint32_t>(magnitude + BitCast<float>(kAnchor)) - kAnchor;
  }
  bits += (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
  return (bits - ((127 - kBias) << 23)) >> kDropped;
}

// The inverse of NarrowMagnitude, for finite values.
template <int kMantissa, int kBias>
JX_HOST_DEVICE float WidenMagnitude(uint32_t fields) {
  constexpr uint32_t kStep = (128 - kBias - kMantissa) << 23;
  if (fields >> kMantissa == 0) return fields * BitCast<float>(kStep);
  return BitCast<float>((fields << (23 - kMantissa)) + ((127 - kBias) << 23));
}

// Each type gives its storage (`Bits`), `Widen` for one element, and `Narrow` for the elements
// of one 32-bit word.
struct Float32 {
  using Bits = uint32_t;
  static constexpr int kPerWord = 1, kPerVector = 4;
  static JX_HOST_DEVICE float Widen(Bits bits) { return BitCast<float>(bits); }
  static JX_HOST_DEVICE uint32_t Narrow(const float* values) {
    return BitCast<uint32_t>(values[0]);
  }
};

struct BFloat16 {
  using Bits = uint16_t;
  static constexpr int kPerWord = 2, kPerVector = 8;
  static JX_HOST_DEVICE float Widen(uint32_t bits) { return BitCast<float>(bits << 16); }
  static JX_HOST_DEVICE uint32_t Narrow(const float* values) {
#ifdef __CUDA_ARCH__
    return BitCast<uint32_t>(__floats2bfloat162_rn(values[0], values[1]));
#else
    auto one = [](float value) {
      uint32_t bits = BitCast<uint32_t>(value);
      return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return one(values[0]) | one(values[1]) << 16;
#endif
  }
};

struct Float16 {
  using Bits = uint16_t;
  static constexpr int kPerWord = 2, kPerVector = 8;
  static JX_HOST_DEVICE float Widen(Bits bits) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    uint32_t fields = bits & 0x7fff;
    if (fields > 0x7c00) return NaN();
    float magnitude = fields == 0x7c00 ? INFINITY : WidenMagnitude<10, 15>(fields);
    return bits >> 15 ? -magnitude : magnitude;
#endif
  }
  static JX_HOST_DEVICE uint32_t Narrow(const float* values) {
#ifdef __CUDA_ARCH__
    return BitCast<uint32_t>(__floats2half2_rn(values[0], values[1]));
#else
    auto one = [](float value) {
      uint32_t sign = BitCast<uint32_t>(value) >> 31 << 15;
      return value != value ? 0x7fff : sign | Min(NarrowMagnitude<10, 15>(fabsf(value)), 0x7c00u);
    };
    return one(values[0]) | one(values[1]) << 16;
#endif
  }
};

// One vector's elements as float32.
template <class T>
struct Floats {
  float values[T::kPerVector];
  JX_HOST_DEVICE float& operator[](int i) { return values[i]; }
  JX_HOST_DEVICE float operator[](int i) const { return values[i]; }
  JX_HOST_DEVICE Floats operator+(Floats other) const {
    JX_UNROLL
    for (int i = 0; i < T::kPerVector; i++) other[i] = values[i] + other[i];
    return other;
  }
};

template <class T>
JX_HOST_DEVICE Floats<T> Unpack(const Vector& vector) {
  Floats<T> floats;
  JX_UNROLL
  for (int i = 0; i < T::kPerVector; i++) {
    floats[i] = T::Widen(vector.words[i / T::kPerWord] >> 16 * (i % T::kPerWord));
  }
  return floats;
}

template <class T>
JX_HOST_DEVICE Vector Pack(const Floats<T>& floats) {
  Vector vector;
  JX_UNROLL
  for (int i = 0; i < 4; i++) vector.words[i] = T::Narrow(floats.values + i * T::kPerWord);
  return vector;
}

// Each sum in float32, rounded to T. Float32 has over twice the digits of the 16-bit types, so
// adding in those types gives the same bits.
template <class T>
JX_HOST_DEVICE Vector Plus(Vector left, const Vector& right) {
#ifdef __CUDA_ARCH__
  if constexpr (T::kPerWord == 2) {
    using Pair = std::conditional_t<std::is_same_v<T, Float16>, __half2, __nv_bfloat162>;
    JX_UNROLL
    for (int i = 0; i < 4; i++) {
      const Pair sum = __hadd2(BitCast<Pair>(left.words[i]), BitCast<Pair>(right.words[i]));
      left.words[i] = BitCast<uint32_t>(sum);
    }
    return left;
  }
#endif
  return Pack(Unpack<T>(left) + Unpack<T>(right));
}

template <class T>
JX_HOST_DEVICE float Rounded(float value) {
  const float word[2] = {value, 0};
  return T::Widen(T::Narrow(word));
}

template <class T>
JX_HOST_DEVICE float LoadElement(const void* array, size_t index) {
  return T::Widen(static_cast<const typename T::Bits*>(array)[index]);
}

template <class T>
JX_HOST_DEVICE void StoreElement(void* array, size_t index, float value) {
  float word[2] = {value, 0};
  static_cast<typename T::Bits*>(array)[index] = T::Narrow(word);
}

}  // namespace jx
