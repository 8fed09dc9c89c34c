#include "core/chain/signature.h"
#include "cuda/chain/launch.h"

namespace jx::chain {
namespace {

void Run(const Call& call, const cuda::Context& context) {
  const int capability = context.device.capability();
  if ((capability != 90 && capability != 100) || !cuda::HasHopperFeatures(context)) {
    throw std::runtime_error(
        "it needs a GPU of compute capability 9.0 or 10.0, and jax_ext built for that GPU");
  }
  const auto launch = call[in::x].dtype == DType::kBFloat16 ? Launch<BFloat16> : Launch<Float16>;
  ForEachPlan(call, context.peers, [&](const Plan& plan) { launch(context, plan); });
}

const Op<cuda::Context> registered(op::kChain, Run);

}  // namespace
}  // namespace jx::chain
