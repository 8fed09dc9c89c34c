#include "core/all_reduce/generic.h"
#include "core/all_reduce/signature.h"
#include "cpu/all_reduce/vectorised.h"

namespace jx::cpu {
namespace {

using namespace all_reduce;

// Enough to make a wait rare, and little enough that a piece and its copies stay in cache.
constexpr size_t kPieceBytes = 512 << 10;

// The passes for extended launches serve any other too, a little more slowly.
template <class T, Sends kSends>
void RunPiece(const Peers& peers, const Arguments& a) {
  Generic<Number<T>, Block, true, kSends, Vectorised<T>>(peers, a).Run(a.rows, {peers});
}

template <class T>
[[gnu::flatten]] void RunRows(const Peers& peers, const Arguments& a) {
  RunPiece<T, Sends::kRows>(peers, a);
}

void Run(const Call& call, const Context& context) {
  WithFloatType(call[out::sum].dtype, [&]<class T>(T) {
    auto run = [&](const Arguments& a) {
      if (a.shard_bytes) return RunPiece<T, Sends::kScatter>(context.peers, a);
      RunRows<T>(context.peers, a);
    };
    ForEachPiece(call, context.peers, run,
                 Min(kPieceBytes, MostBulkBytes(context.peers)) / sizeof(Vector));
  });
}

const Op<Context> registered[] = {{op::kSum, Run},     {op::kNorm, Run},
                                  {op::kQuant, Run},   {op::kExperts, Run},
                                  {op::kScatter, Run}, {op::kScatterNorm, Run}};

}  // namespace
}  // namespace jx::cpu
