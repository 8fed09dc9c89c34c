#include "cpu/all_reduce/vectorised.h"

#include "cpu/all_reduce/bulk_sum.h"
#include "cpu/all_reduce/product.h"
#include "cpu/all_reduce/rms_norm_row.h"

// The loader picks an instance before the thread sanitizer has started.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define JX_WIDEST_VECTORS [[gnu::flatten, gnu::target_clones("avx2", "default")]]
#else
#define JX_WIDEST_VECTORS [[gnu::flatten]]
#endif

namespace jx::cpu {

JX_WIDEST_VECTORS void SumInBulk(DType dtype, Exchange<Block>& exchange,
                                 const all_reduce::Arguments& a, size_t bytes) {
  WithFloatType(dtype, [&]<class T>(T) { BulkSum<Number<T>>(exchange, a, bytes).Run(); });
}

JX_WIDEST_VECTORS void FinishRmsNormRow(DType dtype, const all_reduce::Arguments& a, int row) {
  WithFloatType(dtype, [&]<class T>(T) { RmsNormRow<Number<T>>(a, row).Finish(); });
}

JX_WIDEST_VECTORS void PostProduct(DType dtype, Exchange<Block>& exchange,
                                   const all_reduce::Arguments& a) {
  dtype == DType::kBFloat16 ? PostTiles<Number<BFloat16>>(exchange, a)
                            : PostTiles<Number<Float16>>(exchange, a);
}

}  // namespace jx::cpu
