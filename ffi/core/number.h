// The float formats that ops compute on, and vectors of them.
#pragma once

#include <cmath>
#include <concepts>

#include "core/portable.h"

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

// A format has the conversions that only move bits. A back end's `Number<Format>` adds the rest.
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
};

struct Float16 {
  using Bits = uint16_t;
  static constexpr int kPerWord = 2, kPerVector = 8;
};

template <class T>
concept NumberLike = requires(typename T::Bits bits, const float* values) {
  requires T::kPerVector == 4 * T::kPerWord;
  { T::Widen(bits) } -> std::same_as<float>;        // One element.
  { T::Narrow(values) } -> std::same_as<uint32_t>;  // The elements of one word, to nearest even.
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

template <NumberLike T>
JX_DEVICE Floats<T> Unpack(const Vector& vector) {
  Floats<T> floats;
  JX_UNROLL
  for (int i = 0; i < T::kPerVector; i++) {
    floats[i] = T::Widen(vector.words[i / T::kPerWord] >> 16 * (i % T::kPerWord));
  }
  return floats;
}

template <NumberLike T>
JX_DEVICE Vector Pack(const Floats<T>& floats) {
  Vector vector;
  JX_UNROLL
  for (int i = 0; i < 4; i++) vector.words[i] = T::Narrow(floats.values + i * T::kPerWord);
  return vector;
}

// Each sum in float32, rounded to T. Float32 has over twice the digits of the 16-bit types, so a
// back end that can add a word's pair in its own type gets the same bits.
template <NumberLike T>
JX_DEVICE Vector Plus(Vector left, const Vector& right) {
  if constexpr (requires { T::AddPairs(0, 0); }) {
    JX_UNROLL
    for (int i = 0; i < 4; i++) left.words[i] = T::AddPairs(left.words[i], right.words[i]);
    return left;
  } else {
    return Pack(Unpack<T>(left) + Unpack<T>(right));
  }
}

template <NumberLike T>
JX_DEVICE float Rounded(float value) {
  const float word[2] = {value, 0};
  return T::Widen(T::Narrow(word));
}

template <NumberLike T>
JX_DEVICE float LoadElement(const void* array, size_t index) {
  return T::Widen(static_cast<const typename T::Bits*>(array)[index]);
}

}  // namespace jx
