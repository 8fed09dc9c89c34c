// One launch of a chain of matmuls: each stage multiplies the last stage's result by its weights.
#pragma once

#include "core/all_reduce/arguments.h"
#include "core/chain/routing.h"
#include "core/weight_view.h"

namespace jx::chain {

// A tile is all the rows of 64 columns of a matmul's result.
inline constexpr int kTileColumns = 64;
inline constexpr int kMaxRows = 64, kMaxHidden = 8192;
inline constexpr int kMaxStages = 4, kMaxMatrices = 8;  // In one launch. A call may have more.

enum class Kind : uint8_t {
  kColumn,       // Any number of matrices, each with a result of its own.
  kGated,        // Two matrices: activation(x @ gate) * (x @ up).
  kRow,          // One matrix, then the all-reduce, the residual and the norm.
  kInterleaved,  // Experts only. One matrix, whose even columns are the gate and odd columns up.
};

enum class Activation : uint8_t { kNone, kSilu, kGelu, kGeluTanh, kRelu, kClampedSwiglu };

// A scale or a bias for each output channel, in x's dtype or float32.
struct Channels {
  const std::byte* data;
  uint32_t layer_stride;  // 0 unless there is a row for each layer.
  bool fp32, scalar;
};

// With experts, they are the outer axis of the weight's N, and `columns` are those of one expert.
struct Matrix {
  WeightView weight;
  Channels scale, bias;
  std::byte* result;  // Null under `kRow`, unless there are experts.
  bool fp32_result;
  int columns;
  int first_tile;  // Among its stage's.

  JX_HOST_DEVICE size_t result_row_bytes() const { return size_t(columns) * (fp32_result ? 4 : 2); }
};

// `row % divisor` for a row of a launch, without a division.
struct RowModulus {
  uint32_t divisor, reciprocal;

  static JX_HOST_DEVICE RowModulus Of(uint32_t divisor) {
    return {divisor, CeilDiv(1u << 16, divisor)};
  }
  JX_HOST_DEVICE int operator()(uint32_t row) const {
    return row - (row * reciprocal >> 16) * divisor;
  }
};

// The Lamport slots of one all-reduce. A rank has room for every partial sum of the rows that it
// adds.
//   One-shot: a partial sum goes to every rank, and all add up.
//   Two-shot: it goes only to rank `row % W`, which adds up and sends the total to the others.
struct SumSlots {
  uint32_t first, row_slots;
  RowModulus owner;  // Its divisor is W.
  int rows;
  bool two_shot;

  static SumSlots Of(uint32_t first, int ranks, bool two_shot, int rows, int hidden) {
    const uint32_t row_slots = RoundUp(hidden, kTileColumns) / BFloat16::kPerVector;
    return {first, row_slots, RowModulus::Of(ranks), rows, two_shot};
  }
  JX_HOST_DEVICE uint32_t Partial(int row, int rank) const {
    return first + ((two_shot ? row - owner(row) : row * owner.divisor) + rank) * row_slots;
  }
  JX_HOST_DEVICE uint32_t Total(int row) const { return Partial(rows - 1, owner.divisor + row); }
  JX_HOST_DEVICE uint32_t end() const { return Total(two_shot ? rows : 0); }
};

struct Stage {
  Kind kind;
  Activation activation;
  int first_matrix, matrices;
  int k, tiles;
  const std::byte* x;

  // The rest is for `kRow`. Until `SelectLayer`, a parameter's stride is that of its layers.
  SumSlots slots;
  int norm_layers;
  const int32_t* norm_layer;
  all_reduce::Arguments all_reduce;
};

JX_HOST_DEVICE int MatricesAtOnce(const Stage& stage) { return stage.kind == Kind::kGated ? 2 : 1; }

struct Plan {
  int rows, stages;
  uint32_t slots;  // Of the Lamport buffer, that the all-reduces take. A back end has the others.
  Stage stage[kMaxStages];
  Matrix matrix[kMaxMatrices];

  // Under `kGated` it is the gate, and the next matrix has the same tile.
  JX_HOST_DEVICE int MatrixOf(const Stage& of, int tile) const {
    int index = of.first_matrix;
    if (of.kind == Kind::kGated) return index;
    while (index + 1 < of.first_matrix + of.matrices && tile >= matrix[index + 1].first_tile)
      index++;
    return index;
  }
};

// These two point stacked vectors at their layer, where `layer` is that of the weight. A traced
// index is in device memory, so on a GPU the kernel calls them, on its own copy of the plan.
JX_HOST_DEVICE void SelectLayer(Matrix& matrix, size_t layer) {
  auto select = [&](Channels& of) { of.data += layer * of.layer_stride * (of.fp32 ? 4 : 2); };
  select(matrix.scale), select(matrix.bias);
}

JX_HOST_DEVICE void SelectLayer(Stage& stage, size_t layer) {
  const size_t norm = ReadLayer(stage.norm_layer, stage.norm_layers);
  auto select = [](all_reduce::Parameter& of, size_t index) {
    of.data += index * of.stride * (of.fp32 ? 4 : 2);
    of.stride = 0;
  };
  all_reduce::Arguments& a = stage.all_reduce;
  select(a.bias, layer), select(a.weight, norm), select(a.norm_bias, norm);
  select(a.post_weight, norm);
}

// The slots that a launch must leave for a back end's counters.
inline constexpr int kCounterSlots = 8 * kMaxStages;

// Calls `launch` for each run of stages that fits one launch. All ranks cut alike. A mixture of
// experts or a `ragged_dot` is a launch of its own, whose routing has experts.
void ForEachPlan(const Call& call, const Peers& peers,
                 const std::function<void(Plan&, const Routing&)>& launch);

}  // namespace jx::chain
