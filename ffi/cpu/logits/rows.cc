// `sample`, `top_k` and `log_probs` on the CPU.
#include "core/logits/row_ops.h"
#include "cpu/logits/block.h"

namespace jx::cpu {
namespace {

template <class RowOp>
void Run(const Call& call, const Context& context) {
  const RowOp op = RowOp::Of(call, context.peers);
  const logits::Shard& shard = op.digest.shard;
  for (int row = 0; row < shard.rows; row++) {
    for (int tile = 0; tile < shard.tiles; tile++) {
      logits::DigestTile<LogitsBlock>(op.digest, row, tile);
    }
  }
  const auto teams = logits::Teams::Plan(shard.rows, op.LongestMessage(), context.peers, 1, 0);
  logits::Scratch scratch;
  logits::ForEachRow<LogitsBlock>(op, context.peers, teams, scratch);
}

const Op<Context> sample(logits::op::kSample, Run<logits::Sample<true>>);
const Op<Context> greedy(logits::op::kGreedy, Run<logits::Sample<false>>);
const Op<Context> top_k(logits::op::kTopK, Run<logits::TopK>);
const Op<Context> log_probs(logits::op::kLogProbs, Run<logits::LogProbs>);

}  // namespace
}  // namespace jx::cpu
