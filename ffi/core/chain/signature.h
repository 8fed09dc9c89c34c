// The buffers and settings of `matmul_chain`. core/signature.h explains the lines, and
// jax_ext/_matmul/encode.py writes a chain in these terms.
#pragma once

#include "core/signature.h"

namespace jx::chain {

namespace op {
inline const Signature kChain{"matmul_chain", kInGroup};
}

namespace in {
using namespace op;
inline const Operand x{"x", {kChain, Only(DType::kBFloat16) | Only(DType::kFloat16), Exactly(2)}};
inline const Operand residual{"residual", {kChain, Like(x) | kFloat32, Exactly(2), kOptional}};
// Weights, scales and the biases of column-parallel matmuls, which may differ between ranks.
inline const Operand shards{
    "shards", {kChain, kFloats | Only(DType::kInt8) | Only(DType::kE4M3), From(0), kList}};
// What follows an all-reduce, and so is the same on every rank: biases and the norms' weights.
inline const Operand vectors{"vectors",
                             {kChain, Like(x) | kFloat32, From(1, 2), kList | kOptional}};
// Indices into stacks of layers.
inline const Operand layers{"layers", {kChain, kInt32, Exactly(0), kList | kOptional}};
// For each row, its experts.
inline const Operand ids{"ids", {kChain, kInt32, Exactly(2), kList | kOptional}};
// For each row, its experts' gates, the router's logits, or a shared expert's partial sums.
inline const Operand per_row{"per_row",
                             {kChain, Like(x) | kFloat32, Exactly(2), kList | kOptional}};
// A rank's first expert, or the sizes of a `ragged_dot`'s groups.
inline const Operand groups{"groups", {kChain, kInt32, From(0, 1), kList | kOptional}};
}  // namespace in

namespace out {
using op::kChain;
inline constexpr Types kTypes = Like(in::x) | kFloat32;
// A column-parallel stage has one for each matrix, and a gated stage has one.
inline const Result columns{"columns", {kChain, kTypes, Exactly(2), kList | kOptional}};
// A row-parallel stage has the sum, then the float32 residual and the normalised rows, if any.
inline const Result sums{"sums", {kChain, kTypes, Exactly(2), kList | kOptional}};
// A mixture of experts has its activations and its experts' results, with a row for each choice.
inline const Result scratch{"scratch", {kChain, Like(in::x), Exactly(2), kList | kOptional}};
}  // namespace out

// A setting that names an operand holds its place in that operand's list, or -1 for none.
namespace setting {
using Column = Setting<std::vector<int64_t>>;
using op::kChain;

inline const Setting<int64_t> fp32_result{"fp32_result", kChain};  // Of the last stage.

// One entry for each stage. A mixture of experts is two stages, of which the second is `kRow`.
inline const Column kind{"kind", kChain};
inline const Column activation{"activation", kChain};
inline const Column matrices{"matrices", kChain};  // How many.
inline const Column experts{"experts", kChain};    // Over all ranks, or 0 for a dense stage.
inline const Column choices{"choices", kChain};    // It names `ids`.
inline const Column ranks_per_expert{"ranks_per_expert", kChain};  // 0 stands for all.
inline const Column top_k{"top_k", kChain};    // The choices of a row, in a mixture's first stage.
inline const Column logits{"logits", kChain};  // These three name `per_row`.
inline const Column gates{"gates", kChain};
inline const Column shared{"shared", kChain};
inline const Column grouping{"grouping", kChain};  // It names `groups`.
inline const Column shots{"shots", kChain};
inline const Column normalises{"normalises", kChain};
inline const Column sum_bias{"sum_bias", kChain};  // These four name `vectors`.
inline const Column norm_weight{"norm_weight", kChain};
inline const Column norm_bias{"norm_bias", kChain};
inline const Column post_weight{"post_weight", kChain};
inline const Column norm_layer{"norm_layer", kChain};  // It names `layers`.
inline const Column layer_norm{"layer_norm", kChain};
inline const Column eps{"eps_bits", kChain};  // These three are the bits of a float32.
inline const Column limit{"limit_bits", kChain};
inline const Column weight_offset{"weight_offset_bits", kChain};

// One entry for each matrix.
inline const Column array{"array", kChain};  // These three name `shards`.
inline const Column scale{"scale", kChain};
inline const Column bias{"bias", kChain};
inline const Column layer{"layer", kChain};    // It names `layers`.
inline const Column offset{"offset", kChain};  // In elements, as strides are.
// Five entries for each matrix: K's inner and outer axes, N's, and the axis of layers.
inline const Column sizes{"sizes", kChain};
inline const Column strides{"strides", kChain};
}  // namespace setting

}  // namespace jx::chain
