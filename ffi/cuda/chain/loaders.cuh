// The two threads of a block that issue TMA loads, for all the stages of a launch.
#pragma once

#include <utility>

#include "cuda/chain/counter.cuh"
#include "cuda/chain/shared.cuh"
#include "cuda/gemm/producers.cuh"

namespace jx::chain {

// It needs only the first few bytes of the kernel's parameters, and so starts about a microsecond
// before the weights' producer can.
JX_DEVICE void Prefetch(const FirstWeights& first) {
  const uint32_t start = blockIdx.x * first.block_bytes;
  if (start >= first.bytes) return;
  const std::byte* data = first.data + ReadLayer(first.layer, first.layers) * first.layer_bytes;
  gemm::ptx::PrefetchToL2(data + start, Min(first.block_bytes, first.bytes - start));
}

JX_DEVICE void LoadWeights(Shared& shared, const TensorMaps& maps, const gemm::Pipeline& pipeline) {
  const Plan& plan = shared.parameters.plan;
  const GridLayout& layout = shared.parameters.layout;
  gemm::WeightProducer producer(pipeline);
  JX_NO_UNROLL
  for (int s = 0; s < plan.stages; s++) {
    const Stage& stage = plan.stage[s];
    const int in_flight = layout.stage[s].in_flight;
    layout.stage[s].schedule.ForEach(blockIdx.x, [&](const gemm::Work& work) {
      const int first = plan.MatrixOf(stage, work.tile), last = first + MatricesAtOnce(stage) - 1;
      auto cursor = [&](int m) {
        return gemm::WeightCursor(maps.weights[m], plan.matrix[m].weight, shared.layers[m],
                                  (work.tile - plan.matrix[first].first_tile) * kTileColumns,
                                  work.first_step * gemm::kStepK);
      };
      gemm::WeightCursor one = cursor(first), other = cursor(last);
      JX_NO_UNROLL
      for (int step = 0; step < work.steps; step++) {
        producer.LoadStep(one, in_flight);
        if (last != first) producer.LoadStep(other, in_flight);
      }
    });
  }
}

template <int kRows>
JX_DEVICE void LoadInputs(Exchange<InputLoader>& exchange, Shared& shared, const TensorMaps& maps,
                          gemm::Pipeline pipeline, uint64_t timeout_ns) {
  const GridLayout& layout = shared.parameters.layout;
  JX_NO_UNROLL
  for (int s = 0; s < shared.parameters.plan.stages; s++) {
    const gemm::Schedule schedule = layout.stage[s].schedule;
    const int writers = layout.stage[Max(s - 1, 0)].writers;
    const Counter counter(exchange, layout.stage[Max(s - 1, 0)].counter);
    bool ready = s == 0;
    schedule.ForEach(blockIdx.x, [&](const gemm::Work& work) {
      if (!std::exchange(ready, true)) {
        gemm::ptx::PrefetchTensorMap(&maps.inputs[s]);
        // The consumers read the flag after they have waited for this stage's first slot.
        if (!counter.AwaitWriters(writers, timeout_ns)) shared.stale_input = true;
        gemm::ptx::FenceBeforeTma();
      }
      gemm::LoadInput<kRows>(pipeline, maps.inputs[s], work);
    });
    if (s && ready) counter.AddReader(writers, schedule.blocks);
  }
}

}  // namespace jx::chain
