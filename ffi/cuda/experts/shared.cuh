// What the warp roles of a block of the experts' kernel share.
#pragma once

#include "cuda/chain/shared.cuh"
#include "cuda/experts/sort.cuh"

namespace jx::experts {

// `parameters.layout` gets its schedules once the rows are sorted.
template <int kRows>
struct Shared : chain::Shared {
  SortedRows<kRows> sorted;
  Tiling tilings[kStages];
  Routing routing;
  Tile tile[2];  // The consumers', in turns. The main loop leaves no registers for it.

  // Calls `body(work, tile)` for each piece of this block's work in a stage.
  template <class Body>
  JX_DEVICE void ForEachTile(int stage, Body body) const {
    parameters.layout.stage[stage].schedule.ForEach(blockIdx.x, [&](const gemm::Work& work) {
      body(work, sorted.TileAt(tilings[stage], work.tile));
    });
  }

  // Those that have work.
  JX_DEVICE int BlocksOf(int stage) const { return parameters.layout.stage[stage].schedule.blocks; }
};

}  // namespace jx::experts
