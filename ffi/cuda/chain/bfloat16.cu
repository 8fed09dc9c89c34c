#include "cuda/chain/launch.cuh"

namespace jx::chain {
template void Launch<BFloat16>(const cuda::Context&, const Plan&);
}
