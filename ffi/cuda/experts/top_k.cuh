// A row's experts and gates, from the router's logits.
#pragma once

#include "cuda/chain/roles.cuh"
#include "cuda/experts/launch.h"

namespace jx::experts {

// By the consumers, first of all. Each takes one of the first lines.
JX_DEVICE void PrefetchLogits(const Routing& routing) {
  const uint32_t at = 128 * threadIdx.x, itemsize = routing.fp32_logits ? 4 : 2;
  if (!routing.logits || at >= routing.rows * routing.all_experts * itemsize) return;
  cuda::ptx::PrefetchToL1(routing.logits + at);
}

// By one warp, of which each lane holds `kPerLane` neighbouring logits. In round j the first lane
// that has the highest one drops it, and lane j notes it.
template <class Logit, int kPerLane>
JX_DEVICE void ChooseForRow(const Routing& routing, int row, int32_t* ids, float* logits) {
  const int lane = Consumers::Lane(), first = kPerLane * lane;
  uint32_t keys[kPerLane], noted_key = 0, noted_id = 0;
  JX_UNROLL
  for (int i = 0; i < kPerLane; i++) {
    keys[i] = routing.ReadKey<Logit>(row, Min(first + i, routing.all_experts - 1));
  }
  JX_UNROLL
  for (int i = 0; i < kPerLane; i++) keys[i] = first + i < routing.all_experts ? keys[i] : 0;
  JX_NO_UNROLL
  for (int j = 0; j < routing.per_row; j++) {
    uint32_t key = 0;
    int place = 0;
    JX_UNROLL
    for (int i = 0; i < kPerLane; i++) key = Max(key, keys[i]);
    JX_UNROLL
    for (int i = kPerLane - 1; i >= 0; i--) place = keys[i] == key ? i : place;
    const uint32_t highest = __reduce_max_sync(~0u, key);
    const uint32_t holders = __ballot_sync(~0u, key == highest);
    const bool wins = key == highest && !(holders & ((1u << lane) - 1));
    JX_UNROLL
    for (int i = 0; i < kPerLane; i++) keys[i] = wins && i == place ? 0 : keys[i];
    const uint32_t id = __reduce_max_sync(~0u, wins ? first + place : 0u);
    noted_key = lane == j ? highest : noted_key, noted_id = lane == j ? id : noted_id;
  }
  const int at = row * routing.per_row + lane;
  if (lane < routing.per_row) ids[at] = noted_id, logits[at] = Routing::LogitOf(noted_key);
}

// By the consumers. It leaves the chosen logits in `gates`.
template <class T>
JX_DEVICE void ChooseExperts(const Routing& routing, int32_t* ids, float* gates) {
  auto choose = [&]<class Logit>(Logit) {
    JX_NO_UNROLL
    for (int row = __shfl_sync(~0u, Consumers::Warp(), 0); row < routing.rows;
         row += kConsumerWarps) {
      routing.all_experts <= 128 ? ChooseForRow<Logit, 4>(routing, row, ids, gates)
                                 : ChooseForRow<Logit, kMaxExperts / 32>(routing, row, ids, gates);
    }
  };
  routing.fp32_logits ? choose(Float32{}) : choose(T{});
}

}  // namespace jx::experts
