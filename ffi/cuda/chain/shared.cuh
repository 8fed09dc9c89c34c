// What the warp roles of a block share.
#pragma once

#include "core/chain/epilogue.h"
#include "cuda/chain/launch.h"
#include "cuda/chain/roles.cuh"
#include "cuda/gemm/main_loop.cuh"

namespace jx::chain {

// The static part of a block's shared memory. The dynamic part has the two pipelines and a tile's
// sums.
struct Shared {
  Parameters parameters;
  gemm::PipelineBarriers weights, input;
  Pair channels[2][2][kTileColumns / 2];  // By matrix, the tile's scales and its biases.
  ChunkSums chunk_sums;
  gemm::Progress progress;
  int layers[kMaxMatrices];
  volatile bool stale_input;  // The input's loader gave up its wait.
};

JX_HOST_DEVICE int MatricesAtOnce(const Stage& stage) { return stage.kind == Kind::kGated ? 2 : 1; }

}  // namespace jx::chain
