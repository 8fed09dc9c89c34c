// The limits and codes that Python shares with the chain's kernels.
#include "core/chain/plan.h"
#include "python/bindings.h"

namespace jx {
namespace {
struct Chain {};
}  // namespace

void BindChain(nb::module_& m) {
  using namespace chain;
  nb::class_<Chain> c(m, "Chain");
  c.attr("TILE_COLUMNS") = kTileColumns;
  c.attr("MAX_ROWS") = kMaxRows;
  c.attr("MAX_HIDDEN") = kMaxHidden;
  c.attr("MAX_MATRICES") = kMaxMatrices;
  c.attr("MAX_STAGES") = kMaxStages;
  c.attr("MAX_EXPERTS") = kMaxExperts;
  c.attr("MAX_ROUTED_ROWS") = kMaxRoutedRows;
  c.attr("MAX_POSITIONS") = kMaxPositions;
  c.attr("MAX_TOP_K_ROWS") = kMaxTopKRows;
  c.attr("MAX_TOP_K") = kMaxTopK;
  c.attr("INTERLEAVED") = int(Kind::kInterleaved);
  c.attr("COLUMN") = int(Kind::kColumn);
  c.attr("GATED") = int(Kind::kGated);
  c.attr("ROW") = int(Kind::kRow);
  nb::dict activations;
  activations[nb::none()] = int(Activation::kNone);
  activations["silu"] = int(Activation::kSilu);
  activations["gelu"] = int(Activation::kGelu);
  activations["gelu_tanh"] = int(Activation::kGeluTanh);
  activations["relu"] = int(Activation::kRelu);
  activations["clamped_swiglu"] = int(Activation::kClampedSwiglu);
  c.attr("ACTIVATIONS") = activations;
  c.def_static("lamport_bytes", [](int ranks, bool two_shot, int rows, int hidden) {
    return (SumSlots::Of(0, ranks, two_shot, rows, hidden).end() + kCounterSlots) * sizeof(Vector);
  });
}

}  // namespace jx
