// What a launch of the chain's kernel needs beside its `Plan`.
#pragma once

#include <cuda.h>

#include "core/chain/plan.h"
#include "cuda/gemm/schedule.h"
#include "cuda/launch.h"

namespace jx::chain {

// How a stage lies on the grid.
struct StageGrid {
  int index;
  gemm::Schedule schedule;
  RowModulus slice_of;   // The slice that finishes a row of a split tile.
  int in_flight;         // Slots of weights.
  int team_shift;        // A row's team has 2^team_shift warps.
  int writers;           // The first so many blocks store the stage's result.
  uint32_t counter;      // The Lamport slot that counts them.
  uint32_t slice_slots;  // The first slot of the split-K reduction.
};

struct GridLayout {
  StageGrid stage[kMaxStages];
};

// A block copies this to shared memory at once, since each first read of a kernel's parameters
// would miss the constant cache on the critical path.
struct alignas(16) Parameters {
  Plan plan;
  GridLayout layout;
};

// The start of the first matrix, where that is contiguous. Each block prefetches a part to L2.
struct FirstWeights {
  const std::byte* data;
  const int32_t* layer;
  int64_t layer_bytes;
  int layers;
  uint32_t bytes, block_bytes;
};

struct TensorMaps {
  CUtensorMap weights[kMaxMatrices], inputs[kMaxStages];
};

// Each type is compiled in a file of its own.
template <class Format>
void Launch(const cuda::Context& context, const Plan& plan);

}  // namespace jx::chain
