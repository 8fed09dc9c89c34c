// A few rows' product with weights that are read once, posted tile by tile.
#pragma once

#include "core/all_reduce/shots.h"
#include "cpu/block.h"

namespace jx::cpu {

// Each sum is taken in the order of w's rows.
template <NumberLike T>
void PostTiles(Exchange<Block>& exchange, const all_reduce::Arguments& a) {
  using namespace all_reduce;
  // A tile's sums stay in the first cache, and each is loaded once for a few rows of `w`.
  constexpr int kSums = 4096, kSlab = 4;
  const int tile = kSums / T::kPerVector / a.rows;  // Vectors.
  Shots<T, Block, SentAhead<DynamicConfig<true>>> shots{exchange, a.slot_map};
  for (int first = 0; first < a.vectors; first += tile) {
    const int vectors = Min(tile, a.vectors - first), columns = vectors * T::kPerVector;
    float sums[kSums] = {}, weights[kSlab][kSums];
    for (size_t k = 0; k < size_t(a.depth); k += kSlab) {
      for (int j = 0; j < kSlab; j++) {
        const size_t start = (k + j) * a.hidden + first * T::kPerVector;
        for (int i = 0; i < columns; i++) weights[j][i] = LoadElement<T>(a.w, start + i);
      }
      for (size_t row = 0; row < size_t(a.rows); row++) {
        float x[kSlab], *own = sums + row * columns;
        for (int j = 0; j < kSlab; j++) x[j] = LoadElement<T>(a.x, row * a.depth + k + j);
        for (int i = 0; i < columns; i++) {
          for (int j = 0; j < kSlab; j++) own[i] += x[j] * weights[j][i];
        }
      }
    }
    for (int i = 0; i < a.rows * vectors; i++) {
      const Vector part = Pack(reinterpret_cast<const Floats<T>*>(sums)[i]);
      shots.Send(shots.PlaceOf(i / vectors, first + i % vectors), Sanitize(part));
    }
  }
}

}  // namespace jx::cpu
