#include "cpu/chain/matmul.h"

#include <algorithm>
#include <array>

#include "cpu/number.h"
#include "cpu/widest_vectors.h"

namespace jx::cpu {
namespace {

// The K that is widened at once, and the columns that are contiguous whatever the view.
constexpr int kStep = 8, kRun = 64;

const std::array<float, 256> kE4M3 = [] {
  std::array<float, 256> values;
  for (uint32_t code = 0; code < 256; code++) {
    const float magnitude = (code & 0x7f) == 0x7f ? NaN() : WidenMagnitude<3, 7>(code & 0x7f);
    values[code] = code >> 7 ? -magnitude : magnitude;
  }
  return values;
}();

template <class Element, class Widen>
void Multiply(const float* x, int rows, const WeightView& view, int first, int columns,
              float (*sums)[kPanelColumns], Widen widen) {
  const int depth = view.k.size();
  const Element* layer = reinterpret_cast<const Element*>(view.data) +
                         ReadLayer(view.layer, view.layers) * view.layer_stride;
  for (int row = 0; row < rows; row++) std::fill_n(sums[row], columns, 0.0f);
  float weights[kStep][kPanelColumns];
  for (int k = 0; k < depth; k += kStep) {
    for (int run = 0; run < columns; run += kRun) {
      const Element* from = layer + view.k.OffsetOf(k) + view.n.OffsetOf(first + run);
      const int length = Min(kRun, columns - run);
      if (view.k_major()) {
        for (int i = 0; i < length; i++, from += view.n.inner_stride) {
          for (int j = 0; j < kStep; j++) weights[j][run + i] = widen(from[j]);
        }
      } else {
        for (int j = 0; j < kStep; j++, from += view.k.inner_stride) {
          for (int i = 0; i < length; i++) weights[j][run + i] = widen(from[i]);
        }
      }
    }
    for (int row = 0; row < rows; row++) {
      float factors[kStep];
      std::copy_n(x + size_t(row) * depth + k, kStep, factors);
      for (int i = 0; i < columns; i++) {
        float sum = sums[row][i];
        for (int j = 0; j < kStep; j++) sum += factors[j] * weights[j][i];
        sums[row][i] = sum;
      }
    }
  }
}

template <class T, class... Arguments>
void MultiplyAs(DType stored, Arguments... arguments) {
  switch (stored) {
    case DType::kFloat32:
      return Multiply<float>(arguments..., [](float value) { return Rounded<T>(value); });
    case DType::kInt8:
      return Multiply<int8_t>(arguments..., [](int8_t value) { return float(value); });
    case DType::kE4M3:
      return Multiply<uint8_t>(arguments..., [](uint8_t code) { return kE4M3[code]; });
    default:
      return Multiply<uint16_t>(arguments..., [](uint16_t bits) { return T::Widen(bits); });
  }
}

}  // namespace

JX_WIDEST_VECTORS void MultiplyPanel(DType dtype, const float* x, int rows,
                                     const WeightView& weight, int first, int columns,
                                     float (*sums)[kPanelColumns]) {
  dtype == DType::kBFloat16
      ? MultiplyAs<Number<BFloat16>>(weight.dtype, x, rows, weight, first, columns, sums)
      : MultiplyAs<Number<Float16>>(weight.dtype, x, rows, weight, first, columns, sums);
}

}  // namespace jx::cpu
