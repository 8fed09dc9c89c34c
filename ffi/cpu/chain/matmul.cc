// A block of weights is widened to float32 once, into L1. Each few rows of the input then multiply
// it, with their sums in registers. The vectors lie along the weights' contiguous axis.
#include "cpu/chain/matmul.h"

#include <algorithm>
#include <cstring>

#include "cpu/number.h"

namespace jx::cpu {
namespace {

// With no branch, so that loops of it are vectorised.
float WidenE4M3(uint32_t code) {
  const int fields = code & 0x7f;
  const uint32_t small = BitCast<uint32_t>(fields * 0x1p-9f), large = (fields << 20) + (120 << 23);
  const uint32_t magnitude = fields < 8 ? small : large;
  return BitCast<float>(magnitude | (code & 0x80) << 24 | (fields == 0x7f ? 0x7fffffff : 0));
}

template <class T>
void WidenAs(DType stored, const std::byte* from, int count, float* __restrict to) {
  auto each = [&]<class Element>(Element, auto widen) {
    for (int i = 0; i < count; i++) to[i] = widen(reinterpret_cast<const Element*>(from)[i]);
  };
  switch (stored) {
    case DType::kFloat32:
      return each(float(), Rounded<T>);
    case DType::kInt8:
      return each(int8_t(), [](int value) { return float(value); });
    case DType::kE4M3:
      return each(uint8_t(), WidenE4M3);
    default:
      return each(uint16_t(), T::Widen);
  }
}

// One call of `MultiplyPanel`, for vectors of `kLanes` floats and tiles of `kRows` x `kWidth` sums.
template <int kLanes, int kRows, int kWidth>
struct Panel {
  typedef float Lanes [[gnu::vector_size(4 * kLanes), gnu::aligned(4)]];

  DType dtype;
  PaddedRows x;
  const WeightView& view;
  int first, columns;
  PanelRow* sums;
  const std::byte* layer =
      view.data + ReadLayer(view.layer, view.layers) * view.layer_stride * view.itemsize();

  void Run() const {
    for (int row = 0; row < x.rows; row++) {
      std::fill_n(sums[row].of, RoundUp(columns, kLanes * kWidth), 0.0f);
    }
    view.k_major() ? AlongK() : AlongN();
  }

  // Widens `count` elements from `start` on of the contiguous axis, and adds zeros up to `padded`.
  // The bytes that lie `ahead` of them are for a later block, and are prefetched.
  void Widen(const std::byte* line, const SplitAxis& axis, int start, int count, int padded,
             int64_t ahead, float* to) const {
    for (int done = 0, run; done < count; done += run) {
      run = Min(count - done, axis.inner - (start + done) % axis.inner);
      const std::byte* from = line + axis.OffsetOf(start + done) * view.itemsize();
      for (int at = 0; at < run * view.itemsize(); at += 64) {
        __builtin_prefetch(from + ahead + at, 0, 2);
      }
      dtype == DType::kBFloat16 ? WidenAs<Number<BFloat16>>(view.dtype, from, run, to + done)
                                : WidenAs<Number<Float16>>(view.dtype, from, run, to + done);
    }
    std::fill(to + count, to + padded, 0.0f);
  }

  // Calls `tile.operator()<n>(row)` for runs of n rows, where n halves until it fits.
  template <int kCount = kRows, class Tile>
  void ForEachRows(Tile tile, int row = 0) const {
    for (; row + kCount <= x.rows; row += kCount) tile.template operator()<kCount>(row);
    if constexpr (kCount > 1) ForEachRows<kCount / 2>(tile, row);
  }

  static const Lanes& At(const float* address) { return *reinterpret_cast<const Lanes*>(address); }

  // A tile is `kWidth` vectors of neighbouring columns.
  void AlongN() const {
    constexpr int kDepth = 16, kColumns = 512, kTile = kLanes * kWidth;
    alignas(64) float block[kDepth][kColumns + 16];
    const int64_t ahead = kDepth * view.k.inner_stride * view.itemsize();
    for (int k = 0; k < view.k.size(); k += kDepth) {
      const int depth = Min(kDepth, view.k.size() - k);
      for (int column = 0; column < columns; column += kColumns) {
        const int count = Min(kColumns, columns - column), padded = RoundUp(count, kTile);
        const std::byte* line = layer + view.k.OffsetOf(k) * view.itemsize();
        for (int j = 0; j < depth; j++, line += view.k.inner_stride * view.itemsize()) {
          Widen(line, view.n, first + column, count, padded, ahead, block[j]);
        }
        ForEachRows([&]<int kCount>(int row) {
          for (int i = 0; i < padded; i += kTile) {
            Lanes tile[kCount][kWidth];
            auto sum = [&](int r, int v) { return sums[row + r].of + column + i + v * kLanes; };
            ForEachSum<kCount>([&](int r, int v) { tile[r][v] = At(sum(r, v)); });
            for (int j = 0; j < depth; j++) {
              ForEachSum<kCount>([&](int r, int v) {
                tile[r][v] += Row(row + r)[k + j] * At(block[j] + i + v * kLanes);
              });
            }
            ForEachSum<kCount>(
                [&](int r, int v) { *reinterpret_cast<Lanes*>(sum(r, v)) = tile[r][v]; });
          }
        });
      }
    }
  }

  // A tile is `kWidth` columns, each with a vector of partial sums along K.
  void AlongK() const {
    constexpr int kDepth = 2048;
    alignas(64) float block[kWidth][kDepth + 16];
    const int64_t ahead = kWidth * view.n.inner_stride * view.itemsize();
    for (int k = 0; k < view.k.size(); k += kDepth) {
      const int depth = Min(kDepth, view.k.size() - k), padded = RoundUp(depth, kLanes);
      for (int column = 0; column < columns; column += kWidth) {
        for (int v = 0; v < kWidth; v++) {
          const std::byte* line = layer + view.n.OffsetOf(first + column + v) * view.itemsize();
          Widen(line, view.k, k, depth, padded, ahead, block[v]);
        }
        ForEachRows([&]<int kCount>(int row) {
          Lanes tile[kCount][kWidth] = {};
          for (int j = 0; j < padded; j += kLanes) {
            ForEachSum<kCount>(
                [&](int r, int v) { tile[r][v] += At(Row(row + r) + k + j) * At(block[v] + j); });
          }
          ForEachSum<kCount>(
              [&](int r, int v) { sums[row + r].of[column + v] += Total(tile[r][v]); });
        });
      }
    }
  }

  const float* Row(int row) const { return x.data + size_t(row) * x.stride; }

  template <int kCount, class Body>
  static void ForEachSum(Body body) {
#pragma GCC unroll 32
    for (int i = 0; i < kCount * kWidth; i++) body(i / kWidth, i % kWidth);
  }

  static float Total(const Lanes& lanes) {
    typedef float Four [[gnu::vector_size(16)]];
    Four parts[kLanes / 4], total = {};
    std::memcpy(parts, &lanes, sizeof(parts));
    for (const Four& part : parts) total += part;
    return (total[0] + total[2]) + (total[1] + total[3]);
  }
};

#ifdef __x86_64__
// A tile's sums and one row of its weights fit the 32 registers of AVX-512, or the 16 of AVX2.
template <class... Arguments>
[[gnu::flatten, gnu::target("avx512f,avx512bw,fma")]] void WithAvx512(const Arguments&... all) {
  Panel<16, 4, 4>{all...}.Run();
}

template <class... Arguments>
[[gnu::flatten, gnu::target("avx2,fma")]] void WithAvx2(const Arguments&... all) {
  Panel<8, 4, 2>{all...}.Run();
}
#endif

}  // namespace

[[gnu::flatten]] void MultiplyPanel(DType dtype, PaddedRows x, const WeightView& weight, int first,
                                    int columns, PanelRow* sums) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw")) return WithAvx512(dtype, x, weight, first, columns, sums);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return WithAvx2(dtype, x, weight, first, columns, sums);
  }
#endif
  Panel<4, 4, 2>{dtype, x, weight, first, columns, sums}.Run();
}

}  // namespace jx::cpu
