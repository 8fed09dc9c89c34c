#include "core/chain/signature.h"
#include "cuda/chain/launch.h"
#include "cuda/experts/launch.h"

namespace jx::chain {
namespace {

void Run(const Call& call, const cuda::Context& context) {
  const int capability = context.device.capability();
  if ((capability != 90 && capability != 100) || !cuda::HasHopperFeatures(context)) {
    throw std::runtime_error(
        "it needs a GPU of compute capability 9.0 or 10.0, and jax_ext built for that GPU");
  }
  const bool bf16 = call[in::x].dtype == DType::kBFloat16;
  ForEachPlan(call, context.peers, [&](const Plan& plan, const Routing& routing) {
    if (!routing.experts) return (bf16 ? Launch<BFloat16> : Launch<Float16>)(context, plan);
    (bf16 ? experts::Launch<BFloat16> : experts::Launch<Float16>)(context, plan, routing);
  });
}

const Op<cuda::Context> registered(op::kChain, Run);

}  // namespace
}  // namespace jx::chain
