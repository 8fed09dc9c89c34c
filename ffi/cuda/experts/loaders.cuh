// The thread that loads the chosen experts' weights, and the warp that gathers their rows.
#pragma once

#include "cuda/chain/counter.cuh"
#include "cuda/experts/shared.cuh"
#include "cuda/gemm/producers.cuh"

namespace jx::experts {

template <int kRows>
JX_DEVICE void LoadWeights(Shared<kRows>& shared, const WeightMaps& maps,
                           const gemm::Pipeline& pipeline) {
  const Plan& plan = shared.parameters.plan;
  gemm::WeightProducer producer(pipeline);
  JX_NO_UNROLL
  for (int s = 0; s < plan.stages; s++) {
    const int in_flight = shared.parameters.layout.stage[s].in_flight;
    const int first = plan.stage[s].first_matrix, matrices = shared.tilings[s].matrices;
    const bool is_gated = plan.stage[s].kind == Kind::kGated;
    shared.ForEachTile(s, [&](const gemm::Work& work, const Tile& tile) {
      auto cursor = [&](int m) {
        return gemm::WeightCursor(maps.weights[m], plan.matrix[m].weight, shared.layers[m],
                                  tile.expert, tile.column, work.first_step * gemm::kStepK);
      };
      const gemm::WeightCursor own = cursor(first), up = cursor(first + is_gated);
      JX_NO_UNROLL
      for (int step = 0; step < work.steps; step++) {
        JX_NO_UNROLL
        for (int i = 0; i < matrices; i++) {
          auto next = is_gated && i ? up : own;
          next.Move(is_gated ? 0 : i * kTileColumns, step * gemm::kStepK);
          producer.LoadStep(next, in_flight);
        }
      }
    });
  }
}

// The first stage gathers rows of x, and the second reads the first's results in their order.
template <int kRows>
JX_DEVICE void GatherInputs(Exchange<InputLoader>& exchange, Shared<kRows>& shared,
                            gemm::Pipeline pipeline, uint64_t timeout_ns, int lane) {
  const Plan& plan = shared.parameters.plan;
  JX_NO_UNROLL
  for (int s = 0; s < plan.stages; s++) {
    if (int(blockIdx.x) >= shared.BlocksOf(s)) continue;
    const Counter counter(exchange, shared.parameters.layout.stage[0].counter);
    // The consumers read the flag after they have waited for this stage's first slot.
    if (s && !counter.AwaitWriters(shared.BlocksOf(0), timeout_ns)) shared.stale_input = true;
    __syncwarp();
    const bool is_sorted = s || !shared.routing.is_mixture();
    shared.ForEachTile(s, [&](const gemm::Work& work, const Tile& tile) {
      auto row_of = [&](int i) {
        return is_sorted ? tile.first + i : shared.sorted.rows[tile.first + i];
      };
      gemm::GatherInput<kRows>(pipeline, plan.stage[s].x, plan.stage[s].k, tile.count, row_of, work,
                               lane);
    });
    if (s && lane == 0) counter.AddReader(shared.BlocksOf(0), shared.BlocksOf(1));
  }
  gemm::ptx::AwaitCopies();
}

}  // namespace jx::experts
