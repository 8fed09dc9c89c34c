#include "cpu/all_reduce/vectorised.h"

#include "cpu/all_reduce/bulk_sum.h"
#include "cpu/all_reduce/rms_norm_row.h"
#include "cpu/widest_vectors.h"

namespace jx::cpu {

JX_WIDEST_VECTORS void SumInBulk(DType dtype, Exchange<Block>& exchange,
                                 const all_reduce::Arguments& a, size_t bytes) {
  WithFloatType(dtype, [&]<class T>(T) { BulkSum<Number<T>>(exchange, a, bytes).Run(); });
}

JX_WIDEST_VECTORS void FinishRmsNormRow(DType dtype, const all_reduce::Arguments& a, int row) {
  WithFloatType(dtype, [&]<class T>(T) { RmsNormRow<Number<T>>(a, row).Finish(); });
}

}  // namespace jx::cpu
