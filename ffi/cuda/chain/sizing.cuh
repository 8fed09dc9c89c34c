// How the host sizes a launch of the chain's kernel, or of the experts'.
#pragma once

#include <bit>
#include <span>

#include "cuda/chain/shared.cuh"
#include "cuda/gemm/tensor_map.h"

namespace jx::chain {

inline constexpr int kStepElements = gemm::kBox * gemm::kStepK;

// For each SM. These were tuned on an H200, whole and split four ways.
inline constexpr int kBytesInFlight = 48 << 10;
// In a long stage, bandwidth counts for more than the latency of the exchanges round it.
inline constexpr int kLongStageBytes = 512 << 10, kLongBytesInFlight = 64 << 10;
inline constexpr int kBoxesToSave = 12;  // For split-K to pay.

// Calls `body.operator()<kRows>()` with the smallest tile that holds so many rows, or the largest.
template <class Body>
void WithTileRows(int rows, Body body) {
  if (rows <= 8) return body.template operator()<8>();
  if (rows <= 16) return body.template operator()<16>();
  if (rows <= 32) return body.template operator()<32>();
  body.template operator()<kMaxRows>();
}

inline int TeamShift(const Stage& stage) {
  const unsigned warps = Min(CeilDiv(stage.all_reduce.vectors, 32), kConsumerWarps);
  return std::countr_zero(std::bit_ceil(warps));
}

inline uint32_t CounterSlot(const Plan& plan, int stage) {
  return plan.slots + stage * (kCounterSlots / kMaxStages);
}

inline std::span<const Matrix> MatricesOf(const Plan& plan) {
  const Stage& last = plan.stage[plan.stages - 1];
  return {plan.matrix, size_t(last.first_matrix + last.matrices)};
}

// The kernel prefetches them all, so the spare ones must be valid too.
inline void MapWeights(const Plan& plan, std::span<CUtensorMap> maps) {
  const std::span matrices = MatricesOf(plan);
  for (size_t m = 0; m < maps.size(); m++) {
    maps[m] = m < matrices.size() ? gemm::WeightMap(matrices[m].weight) : maps[0];
  }
}

// The dynamic shared memory: the two rings, and then a tile's sums.
struct Rings {
  gemm::PipelineShape weights, input;
  int most_in_flight;  // Slots of weights.
  size_t shared_bytes;
};

// The weights get all that the block's `Static` shared memory and the rest leave.
template <int kRows, class Static>
Rings RingsFor(const Plan& plan) {
  // Of compute capabilities 9.0 and 10.0. The static part is rounded up to the swizzle's alignment.
  constexpr int kDynamicBytes = (227 << 10) - RoundUp(sizeof(Static) + 64, 1024);
  constexpr int kGroups = gemm::kWarpgroups<kRows>;
  constexpr gemm::PipelineShape input{kRows <= 16   ? 8
                                      : kRows == 32 ? 6
                                                    : 4,
                                      gemm::InputStep<kRows>::kBytes};
  static_assert(input.slots % kGroups == 0, "a slot of the input always has the same warpgroup");
  constexpr int others = input.slots * input.slot_bytes + sizeof(gemm::TileSums<kRows>);
  static_assert(others + kGroups * kStepElements * sizeof(float) <= kDynamicBytes);

  int itemsize = 1;
  for (const Matrix& matrix : MatricesOf(plan)) itemsize = Max(itemsize, matrix.weight.itemsize());
  gemm::PipelineShape weights{0, kStepElements * itemsize};
  weights.slots = Min((kDynamicBytes - others) / weights.slot_bytes, gemm::kMaxSlots);
  if (gemm::MaxInFlight(weights.slots, kGroups) * weights.slot_bytes < kBytesInFlight) {
    weights.slots -= weights.slots % kGroups;
  }
  return {weights, input, gemm::MaxInFlight(weights.slots, kGroups),
          size_t(weights.bytes() + others)};
}

}  // namespace jx::chain
