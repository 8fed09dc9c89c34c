// The traced settings of `sample` and `verify`.
#pragma once

#include "core/call.h"
#include "core/logits/noise.h"
#include "core/logits/signature.h"

namespace jx::logits {

// One value for all rows, or one a row.
template <class T>
struct PerRow {
  const T* values = nullptr;
  int stride = 0;

  static PerRow Of(const Buffer& buffer) { return {buffer.as<T>(), buffer.count() > 1}; }
  JX_HOST_DEVICE T operator[](int row) const { return values[row * stride]; }
};

JX_HOST_DEVICE float UsableTemperature(float temperature) {
  return fminf(fmaxf(temperature, 1e-30f), 1e30f);
}

// 2 to the power of this times a logit is exp(logit / temperature).
JX_HOST_DEVICE float ExponentScale(float temperature) {
  return kLog2E / UsableTemperature(temperature);
}

struct RowFilters {
  float temperature, top_p, min_p;
  int k;  // 0 for none.
  Order order;

  JX_HOST_DEVICE bool valid() const { return temperature >= 0 && top_p == top_p && min_p == min_p; }

  // Of all that the ranks must agree on. A greedy row's key does not count.
  JX_HOST_DEVICE uint32_t Checksum(const Noise& noise, int other = 0) const {
    uint32_t checksum = k;
    auto add = [&](auto word) {
      checksum = (checksum ^ checksum >> 15) * 0x9E3779B1u + BitCast<uint32_t>(word);
    };
    JX_UNROLL
    for (uint32_t word : noise.key) add(temperature > 0 ? word : 0);
    add(temperature), add(top_p), add(min_p), add(other);
    return checksum;
  }
};

struct Filters {
  PerRow<float> temperature, top_p, min_p;
  PerRow<int> top_k;
  int vocab;
  Order order;

  static Filters Of(const Call& call) {
    return {PerRow<float>::Of(call[in::temperature]),
            PerRow<float>::Of(call[in::top_p]),
            PerRow<float>::Of(call[in::min_p]),
            PerRow<int>::Of(call[in::top_k]),
            int(call[setting::vocab]),
            call[setting::order]};
  }

  JX_HOST_DEVICE RowFilters operator[](int row) const {
    const int k = top_k[row];
    return {temperature[row], top_p[row], min_p[row], k > 0 && k < vocab ? k : 0, order};
  }
};

}  // namespace jx::logits
