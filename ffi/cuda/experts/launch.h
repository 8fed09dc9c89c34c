// What a launch of the experts' kernel needs beside the chain's `Parameters`.
#pragma once

#include "cuda/chain/launch.h"

namespace jx::experts {

using namespace chain;

inline constexpr int kStages = 2, kMatrices = 3;  // At most.

// How a stage cuts an expert's matrix. The kernel schedules the tiles, once it has the routing.
struct Tiling {
  int width;  // A tile is this many times 64 columns, each with a warpgroup of its own if over 1.
  int tiles;  // For each block of rows.
  int k, matrices, max_slices;
};

// With 64 rows they would need more registers than there are.
template <int kRows>
inline constexpr bool kHasWideTiles = kRows <= 32;

struct Tilings {
  Tiling stage[kStages];
};

struct WeightMaps {
  CUtensorMap weights[kMatrices];
};

// Each type is compiled in a file of its own.
template <class Format>
void Launch(const cuda::Context& context, const Plan& plan, const Routing& routing);

}  // namespace jx::experts
