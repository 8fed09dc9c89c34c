// Tokens in order: the higher value first and, of equal values, the lower id.
#pragma once

#include <cmath>

#include "core/portable.h"

namespace jx::logits {

inline constexpr float kLargest = 3.40282347e38f;
inline constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;
inline constexpr int kLastId = 0x7fffffff;

// A float that is not NaN as an integer in the same order. Both zeros give the same one.
JX_HOST_DEVICE uint32_t Ordered(float value) {
  uint32_t bits = BitCast<uint32_t>(value);
  return bits >> 31 ? -bits : bits | 0x80000000;
}

JX_HOST_DEVICE float FromOrdered(uint32_t ordered) {
  return BitCast<float>(ordered >> 31 ? ordered & 0x7fffffff : -ordered);
}

// The greater key comes first. No key is 0, and neither half of one is the sentinel.
//
// Every filter keeps the tokens whose key is at least some "threshold". One more than a token's key
// is the threshold of those ahead of it.
using Key = uint64_t;

JX_HOST_DEVICE Key KeyOf(float value, int id) { return Key(Ordered(value)) << 32 | (kLastId - id); }
JX_HOST_DEVICE float ValueOf(Key key) { return FromOrdered(key >> 32); }
JX_HOST_DEVICE int IdOf(Key key) { return int(kLastId - uint32_t(key)); }
JX_HOST_DEVICE Key ThresholdAt(float value) { return KeyOf(value, kLastId); }

// A threshold as a test on values: a token is at or above it if its logit is at least `Least(id)`.
struct ThresholdTest {
  float at, above;
  int last_id;

  static JX_HOST_DEVICE ThresholdTest Of(Key threshold) {
    return {ValueOf(threshold), FromOrdered((threshold >> 32) + 1), IdOf(threshold)};
  }
  JX_HOST_DEVICE float Least(int id) const { return id <= last_id ? at : above; }
};

// In a sum, +inf counts as the largest float. NaN stays.
JX_HOST_DEVICE float Finite(float logit) { return logit > kLargest ? kLargest : logit; }

// What to subtract from logits whose maximum is `top`, so that infinities make no NaN.
JX_HOST_DEVICE float ShiftFor(float top) { return fminf(fmaxf(top, -kLargest), kLargest); }

}  // namespace jx::logits
