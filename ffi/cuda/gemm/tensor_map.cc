#include "cuda/gemm/tensor_map.h"

#include "cuda/driver.h"
#include "cuda/gemm/schedule.h"

namespace jx::gemm {
namespace {

struct Axis {
  int64_t size, stride;
};

// Rows of 64 or 128 bytes are swizzled over that width.
template <int kRank>
CUtensorMap Encode(const std::byte* data, int itemsize, const Axis (&axes)[kRank], int box_rows,
                   int box_columns) {
  const int row_bytes = box_columns * itemsize;
  cuuint64_t sizes[kRank], strides[kRank];
  cuuint32_t box[kRank], ones[kRank];
  for (int i = 0; i < kRank; i++) {
    sizes[i] = axes[i].size;
    strides[i] = axes[i].size > 1 ? axes[i].stride * itemsize : sizeof(Vector);
    box[i] = ones[i] = 1;
  }
  box[0] = box_columns, box[1] = box_rows;
  CUtensorMap map;
  JX_DRIVER(cuTensorMapEncodeTiled, &map,
            itemsize == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
            : itemsize == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                            : CU_TENSOR_MAP_DATA_TYPE_UINT32,
            kRank, const_cast<std::byte*>(data), sizes, strides + 1, box, ones,
            CU_TENSOR_MAP_INTERLEAVE_NONE,
            row_bytes == 64    ? CU_TENSOR_MAP_SWIZZLE_64B
            : row_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B
                               : CU_TENSOR_MAP_SWIZZLE_NONE,
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

}  // namespace

CUtensorMap WeightMap(const WeightView& view) {
  const SplitAxis &near = view.k_major() ? view.k : view.n, &far = view.k_major() ? view.n : view.k;
  return Encode(view.data, view.itemsize(),
                {{near.inner, 1},
                 {far.inner, far.inner_stride},
                 {view.n.outer, view.n.outer_stride},
                 {view.k.outer, view.k.outer_stride},
                 {view.layers, view.layer_stride}},
                kBox, Min(kBox, 128 / view.itemsize()));
}

CUtensorMap InputMap(const std::byte* data, int rows, int k, int box_rows, int box_k) {
  return Encode(data, 2, {{k, 1}, {rows, k}}, box_rows, box_k);
}

}  // namespace jx::gemm
