// `sample`, `verify`, `top_k` and `log_probs` on the CPU.
#include <memory>

#include "core/logits/cutoff.h"
#include "core/logits/nucleus_pass.h"
#include "core/logits/one_pass.h"
#include "core/logits/sample.h"
#include "core/logits/verify.h"
#include "cpu/logits/block.h"

namespace jx::cpu {
namespace {

template <class RowOp>
void FinishRows(const RowOp& op, int rows, const Context& context) {
  const auto teams = logits::Teams::Plan(rows, op.LongestMessage(), context.peers, 1, 0);
  logits::Scratch scratch;
  logits::ForEachRow<LogitsBlock>(op, context.peers, teams, scratch);
}

template <class RowOp>
void Run(const Call& call, const Context& context) {
  const RowOp op = RowOp::Of(call, context.peers);
  const logits::Shard& shard = op.stats.shard;
  for (int row = 0; row < shard.rows; row++) {
    for (int tile = 0; tile < shard.tiles; tile++) {
      logits::ComputeTileStats<LogitsBlock>(op.stats, row, tile, row);
    }
  }
  FinishRows(op, shard.rows, context);
}

void RunNucleusPass(const Call& call, const Context& context) {
  using Memory = logits::PartMemory<logits::kWidestNucleusPass / logits::kTile + 1>;
  const auto op = logits::NucleusPass::Of(call, context.peers);
  op.Run<WarpRoles>(context.peers, op.PlanFor(context.peers, 1, 1, 1), 0, 0,
                    *std::make_unique_for_overwrite<Memory>());
}

template <logits::Scored kScored>
void RunOnePass(const Call& call, const Context& context) {
  using OnePass = logits::OnePass<kScored>;
  const auto op = OnePass::Of(call, context.peers);
  typename OnePass::Memory memory;
  logits::Parts parts{};
  do {
    parts = op.Plan(parts.end, context.peers, 1, 1);
    op.template Run<WarpRoles>(context.peers, parts, 0, 0, memory);
  } while (parts.end < op.shard.rows);
}

template <bool kDraws>
void RunSample(const Call& call, const Context& context) {
  switch (call[logits::setting::sampler]) {
    case logits::Sampler::kFromSupport:
      return Run<logits::SampleFromSupport>(call, context);
    case logits::Sampler::kFromStats:
      return Run<logits::Sample<kDraws>>(call, context);
    case logits::Sampler::kNucleusPass:
      return RunNucleusPass(call, context);
    case logits::Sampler::kOnePass:
      return RunOnePass<kDraws ? logits::Scored::kFew : logits::Scored::kNone>(call, context);
  }
}

void RunVerify(const Call& call, const Context& context) {
  const auto op = logits::VerifyArguments::Of(call, context.peers);
  for (int row = 0; row < op.rows(); row++) {
    for (int tile = 0; tile < op.stats.shard.tiles; tile++)
      op.ComputeTileStats<LogitsBlock>(row, tile);
  }
  FinishRows(logits::WeighDrafts{op}, op.rows(), context);
  FinishRows(logits::SettleDrafts{op}, op.requests(), context);
}

void RunTopK(const Call& call, const Context& context) {
  if (call.Has(logits::setting::argmax)) return RunOnePass<logits::Scored::kArgmax>(call, context);
  Run<logits::TopK>(call, context);
}

const Op<Context> sample(logits::op::kSample, RunSample<true>);
const Op<Context> greedy(logits::op::kGreedy, RunSample<false>);
const Op<Context> cutoff(logits::op::kCutoff, Run<logits::Cutoff>);
const Op<Context> verify(logits::op::kVerify, RunVerify);
const Op<Context> top_k(logits::op::kTopK, RunTopK);
const Op<Context> log_probs(logits::op::kLogProbs, Run<logits::LogProbs>);

}  // namespace
}  // namespace jx::cpu
