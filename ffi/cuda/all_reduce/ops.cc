#include "core/all_reduce/signature.h"
#include "cuda/launch.h"

namespace jx::all_reduce {

template <class T>
void LaunchPiece(const cuda::Context& context, const Arguments& a);

namespace {

void Run(const Call& call, const cuda::Context& context) {
  WithFloatType(call[out::sum].dtype, [&]<class T>(T) {
    ForEachPiece(call, context.peers, [&](const Arguments& a) { LaunchPiece<T>(context, a); });
  });
}

const Op<cuda::Context> registered[] = {
    {op::kSum, Run}, {op::kNorm, Run}, {op::kQuant, Run}, {op::kExperts, Run}};

}  // namespace
}  // namespace jx::all_reduce
