// What the warp roles of a block share.
#pragma once

#include "core/chain/epilogue.h"
#include "cuda/chain/launch.h"
#include "cuda/chain/roles.cuh"
#include "cuda/gemm/main_loop.cuh"

namespace jx::chain {

struct TileChannels {
  Pair scales[kTileColumns / 2], biases[kTileColumns / 2];

  JX_DEVICE PairChannels OfLane(int lane) const { return {scales[lane], biases[lane]}; }
};

// The static part of a block's shared memory. The dynamic part has the two pipelines and a tile's
// sums.
struct Shared {
  Parameters parameters;
  gemm::PipelineBarriers weights, input;
  TileChannels channels[2];  // By matrix.
  ChunkSums chunk_sums;
  gemm::Progress progress;
  int layers[kMaxMatrices];
  volatile bool stale_input;  // The input's loader gave up its wait.
};

}  // namespace jx::chain
