// The common work of an all-reduce, in loops that the compiler vectorises. `Generic` does the rest.
// Both give the same bits.
#pragma once

#include "core/all_reduce/arguments.h"
#include "core/exchange.h"
#include "cpu/block.h"

namespace jx::cpu {

// The largest message that has room in the bulk region, whatever its rounding.
inline size_t MostBulkBytes(const Peers& peers) {
  return peers.layout.bulk_bytes / peers.size - 1024;
}

// From `a.x` to `a.sum`. After a failure the sums are anything.
void SumInBulk(DType dtype, Exchange<Block>& exchange, const all_reduce::Arguments& a,
               size_t bytes);

// The residual and the RMS norm of an aligned row whose sum is in `a.sum`.
void FinishRmsNormRow(DType dtype, const all_reduce::Arguments& a, int row);

template <class Format>
struct Vectorised {
  const Peers& peers;

  static constexpr DType kDType = std::is_same_v<Format, Float32>    ? DType::kFloat32
                                  : std::is_same_v<Format, BFloat16> ? DType::kBFloat16
                                                                     : DType::kFloat16;

  // All ranks choose alike. A small message has the GPU's protocol, and loses nothing by it.
  bool Sum(Exchange<Block>& exchange, const all_reduce::Arguments& a) const {
    const size_t elements = size_t(a.rows - 1) * a.hidden + a.last_hidden;
    const size_t bytes = elements * sizeof(typename Format::Bits);
    const bool fits = !a.experts.present && elements % Format::kPerWord == 0 && bytes > (8 << 10) &&
                      bytes <= MostBulkBytes(peers);
    if (fits) SumInBulk(kDType, exchange, a, bytes);
    return fits;
  }

  static bool Finish(const all_reduce::Arguments& a, int row) {
    const bool fits = a.aligned && !a.extended() && !a.layer_norm && !a.bias.data &&
                      !a.norm_bias.data && a.quant.format == all_reduce::Format::kNone;
    if (fits) FinishRmsNormRow(kDType, a, row);
    return fits;
  }
};

}  // namespace jx::cpu
