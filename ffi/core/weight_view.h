// A K x N matrix of weights that is read in place, as a strided part of a larger array.
#pragma once

#include "core/buffer.h"

namespace jx {

// K or N as two axes, such as a head's elements and the heads. Strides are in elements.
struct SplitAxis {
  int inner, outer;
  int64_t inner_stride, outer_stride;

  JX_HOST_DEVICE int size() const { return inner * outer; }
  int64_t OffsetOf(int index) const {
    return index % inner * inner_stride + index / inner * outer_stride;
  }
};

// A traced index into an axis of `count` layers. As in `lax.dynamic_index_in_dim`, a negative one
// counts from the end, and it is then clamped.
JX_HOST_DEVICE int ReadLayer(const int32_t* index, int count) {
  const int layer = index ? *index : 0;
  return Max(0, Min(layer < 0 ? layer + count : layer, count - 1));
}

// One of the two inner axes is contiguous. An inner axis that has an outer one is whole tiles.
struct WeightView {
  const std::byte* data;
  const int32_t* layer;  // Null unless the array is a stack.
  int64_t layer_stride;
  int layers;
  DType dtype;
  SplitAxis k, n;

  JX_HOST_DEVICE bool k_major() const { return k.inner_stride == 1; }
  JX_HOST_DEVICE int itemsize() const {
    return dtype == DType::kFloat32 ? 4 : dtype == DType::kInt8 || dtype == DType::kE4M3 ? 1 : 2;
  }
};

}  // namespace jx
