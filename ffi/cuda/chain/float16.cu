#include "cuda/chain/launch.cuh"

namespace jx::chain {
template void Launch<Float16>(const cuda::Context&, const Plan&);
}
