// The chain on a CPU rank. Its one thread takes every tile and then every row, so it needs neither
// split-K nor counters between stages. Between ranks it runs the GPU's protocol.
#include "core/chain/signature.h"
#include "cpu/block.h"
#include "cpu/chain/experts.h"

namespace jx::cpu {
namespace {

using namespace chain;

// The one thread holds all of a row.
struct RowTeam {
  static constexpr int kVectors = kMaxHidden / BFloat16::kPerVector;
  int vectors;

  template <class Body>
  void ForEach(Body body) const {
    for (int v = 0; v < vectors; v++) body(v, v);
  }
  template <class Term>
  float Sum(Term term) const {
    double total = 0;
    ForEach([&](int k, int v) { total += term(k, v); });
    return total;
  }
};

// All the tiles of one matrix, or of a gate and the matrix after it.
template <class T>
void RunMatrix(DType dtype, Exchange<Block>& exchange, const Stage& stage, const Matrix* matrix,
               PaddedRows x, Scratch& scratch) {
  const int columns = matrix->columns, last = stage.kind == Kind::kGated;
  for (int panel = 0; panel < columns; panel += kPanelColumns) {
    const int width = Min(kPanelColumns, columns - panel);
    for (int i = 0; i <= last; i++) {
      MultiplyPanel(dtype, x, matrix[i].weight, panel, width, scratch.sums[i]);
    }
    for (int i = 0; i < width; i += 2) {
      auto channels = [&](const Matrix& of) {
        auto load = [&](const Channels& vector, int column, float absent) {
          return LoadedChannel<T>(vector, panel + column, columns, absent).value();
        };
        return PairChannels{{load(of.scale, i, kNoScale), load(of.scale, i + 1, kNoScale)},
                            {load(of.bias, i, kNoBias), load(of.bias, i + 1, kNoBias)}};
      };
      const PairEpilogue<T, Block> epilogue(exchange, stage, *matrix, panel + i,
                                            channels(matrix[0]), channels(matrix[last]));
      for (int row = 0; row < x.rows; row++) {
        const float *first = scratch.sums[0][row].of + i, *up = scratch.sums[last][row].of + i;
        Pair sums[] = {{first[0], first[1]}};
        epilogue({row}, sums, {Pair{up[0], up[1]}}, [](int) { return true; });
      }
    }
  }
}

template <class T>
void RunPlan(DType dtype, const Peers& peers, Plan& plan, const Routing& routing) {
  Scratch& scratch = Scratch::OfThread();
  Exchange<Block> exchange(peers);
  exchange.AwaitHandshake();
  const SortedRows sorted(T{}, routing);
  for (Stage& stage : std::span(plan.stage, plan.stages)) {
    const std::span matrices(plan.matrix + stage.first_matrix, stage.matrices);
    auto layer_of = [](const Matrix& of) { return ReadLayer(of.weight.layer, of.weight.layers); };
    for (Matrix& matrix : matrices) SelectLayer(matrix, layer_of(matrix));
    SelectLayer(stage, layer_of(matrices[0]));
    if (routing.experts) {
      RunExperts<T>(dtype, exchange, routing, sorted, stage, matrices.data(), scratch);
    } else {
      const PaddedRows x = scratch.Widen<T>(stage.x, plan.rows, stage.k);
      for (const Matrix& matrix : stage.kind == Kind::kGated ? matrices.first(1) : matrices) {
        RunMatrix<T>(dtype, exchange, stage, &matrix, x, scratch);
      }
    }
    if (stage.kind != Kind::kRow) continue;
    RowTeam team{stage.all_reduce.vectors};
    for (int row = 0; row < plan.rows; row++) FinishRow<T>(exchange, stage, row, team);
  }
}

void Run(const Call& call, const Context& context) {
  const DType dtype = call[in::x].dtype;
  const auto run = dtype == DType::kBFloat16 ? RunPlan<Number<BFloat16>> : RunPlan<Number<Float16>>;
  ForEachPlan(call, context.peers, [&](Plan& plan, const Routing& routing) {
    run(dtype, context.peers, plan, routing);
  });
}

const Op<Context> registered(op::kChain, Run);

}  // namespace
}  // namespace jx::cpu
