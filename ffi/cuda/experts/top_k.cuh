// A row's experts and gates, from the router's logits.
#pragma once

#include "cuda/chain/roles.cuh"
#include "cuda/experts/launch.h"

namespace jx::experts {

// By one warp. Each lane holds `kPerLane` logits, and lane j ends with the jth highest.
template <class T, int kPerLane>
JX_DEVICE void ChooseForRow(const Routing& routing, int row, int32_t* ids, float* gates) {
  const int lane = Consumers::Lane();
  uint32_t keys[kPerLane], own_key = 0, own_id = 0;
  JX_UNROLL
  for (int i = 0; i < kPerLane; i++) {
    keys[i] = routing.ReadKey<T>(row, Min(32 * i + lane, routing.all_experts - 1));
  }
  JX_UNROLL
  for (int i = 0; i < kPerLane; i++) keys[i] = 32 * i + lane < routing.all_experts ? keys[i] : 0;
  JX_NO_UNROLL
  for (int j = 0; j < routing.per_row; j++) {
    uint32_t key = 0, id = ~0u;
    JX_UNROLL
    for (int i = 0; i < kPerLane; i++) key = Max(key, keys[i]);
    key = __reduce_max_sync(~0u, key);
    JX_UNROLL
    for (int i = kPerLane - 1; i >= 0; i--) id = keys[i] == key ? 32 * i + lane : id;
    id = __reduce_min_sync(~0u, id);
    JX_UNROLL
    for (int i = 0; i < kPerLane; i++) keys[i] = 32 * i + lane == id ? 0 : keys[i];
    if (lane == j) own_key = key, own_id = id;
  }
  const float logit = Routing::LogitOf(own_key), highest = __shfl_sync(~0u, logit, 0);
  const float weight = lane < routing.per_row ? expf(logit - highest) : 0;
  const float total = Consumers::WarpReduce(weight, std::plus<float>());
  if (lane >= routing.per_row) return;
  ids[row * routing.per_row + lane] = own_id;
  gates[row * routing.per_row + lane] = weight / total;
}

// By the consumers, for every row.
template <class T>
JX_DEVICE void ChooseExperts(const Routing& routing, int32_t* ids, float* gates) {
  JX_NO_UNROLL
  for (int row = Consumers::Warp(); row < routing.rows; row += kConsumerWarps) {
    routing.all_experts <= 128 ? ChooseForRow<T, 4>(routing, row, ids, gates)
                               : ChooseForRow<T, kMaxExperts / 32>(routing, row, ids, gates);
    __syncwarp();
  }
}

}  // namespace jx::experts
