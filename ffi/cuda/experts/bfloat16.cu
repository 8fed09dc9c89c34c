#include "cuda/experts/launch.cuh"

namespace jx::experts {
template void Launch<BFloat16>(const cuda::Context&, const Plan&, const Routing&);
}
