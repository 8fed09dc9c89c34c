// A chain of matmuls as one persistent, warp-specialised kernel, with one block on each SM.
//
// - One thread streams the weights of every stage, in order. It waits for nothing but room in its
//   pipeline, so the next matmul's weights arrive while the ranks wait for each other.
// - One thread loads each stage's input, once a counter says that the stage before has stored it.
// - Four warpgroups multiply, finish tiles, and take the rows of each all-reduce.
//
// After a failure every wait between blocks or ranks ends at once. The three roles still run
// through all of their work, so that none is left waiting for another, and the results are NaN.
// docs/internals/matmul.md has the protocol's argument.
#pragma once

#include "cuda/chain/consumer.cuh"
#include "cuda/chain/loaders.cuh"

namespace jx::chain {

template <class T, int kRows>
__global__ void __launch_bounds__(kThreads, 1)
    MatmulChain(const FirstWeights first, const __grid_constant__ Peers peers,
                const gemm::PipelineShape weight_shape, const gemm::PipelineShape input_shape,
                const __grid_constant__ Parameters parameters,
                const __grid_constant__ TensorMaps maps) {
#ifdef JX_HAS_GEMM
  if (__CUDA_ARCH__ != 900 && kRows > 16) __trap();  // Those sizes are XLA's there.
  __shared__ Shared shared;
  extern __shared__ __align__(1024) std::byte dynamic[];
  const uint32_t base = gemm::ptx::SharedAddress(dynamic);
  const gemm::Pipeline weights(weight_shape, base, shared.weights, peers.timeout_ns),
      input(input_shape, base + weight_shape.bytes(), shared.input, peers.timeout_ns);
  const int warp = __shfl_sync(~0u, cuda::Block::Warp(), 0), lane = cuda::Block::Lane();
  // Through a generic address these are ordinary loads, which a warp makes all at once.
  const Parameters& given = *cuda::ptx::Opaque(&parameters);

  // Every role reads the epoch before the barrier, and so before this block can move it on.
  if (warp == kWeightWarp) {
    PrepareWeights(shared, given, maps.weights, weights, lane);
    SyncAllRoles();
    if (gemm::ptx::ElectOne()) LoadWeights(shared, maps, weights);
  } else if (warp == kInputWarp) {
    if (lane == 0) gemm::ptx::PrefetchTensorMap(&maps.inputs[0]);
    Exchange<InputLoader> exchange(peers);
    shared.stale_input = false, shared.progress = {};
    input.Init(lane, gemm::kInputArrivals<kRows>);
    SyncAllRoles();
    if (gemm::ptx::ElectOne()) LoadInputs<kRows>(exchange, shared, maps, input, peers.timeout_ns);
  } else {
    if (threadIdx.x == kConsumerThreads - 1) Prefetch(first);
    CopyParameters(shared, given);
    Exchange<Consumers> exchange(peers);
    SyncAllRoles();
    auto* sums = dynamic + weight_shape.bytes() + input_shape.bytes();
    Consumer<T, kRows>(exchange, shared, *reinterpret_cast<gemm::TileSums<kRows>*>(sums), weights,
                       input)
        .Run();
  }
#else
  __trap();
#endif
}

}  // namespace jx::chain
