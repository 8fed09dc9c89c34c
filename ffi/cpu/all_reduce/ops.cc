#include "core/all_reduce/signature.h"
#include "core/all_reduce/streamed.h"
#include "cpu/block.h"

namespace jx::cpu {
namespace {

using namespace all_reduce;

// Enough to make a wait rare, and little enough to stay in cache between the passes.
constexpr int kBatchVectors = 16384;

template <class T, bool kExtended>
[[gnu::flatten]] void RunPiece(const Peers& peers, const Arguments& a) {
  Streamed<Number<T>, Block, kExtended>(peers, a).Run(CeilDiv(kBatchVectors, a.vectors));
}

void Run(const Call& call, const Context& context) {
  WithFloatType(call[out::sum].dtype, [&]<class T>(T) {
    ForEachPiece(call, context.peers, [&](const Arguments& a) {
      a.extended() ? RunPiece<T, true>(context.peers, a) : RunPiece<T, false>(context.peers, a);
    });
  });
}

const Op<Context> registered[] = {
    {op::kSum, Run}, {op::kNorm, Run}, {op::kQuant, Run}, {op::kExperts, Run}};

}  // namespace
}  // namespace jx::cpu
