// The buffers and settings of the all-reduce family. core/signature.h explains the lines.
#pragma once

#include "core/all_reduce/arguments.h"
#include "core/signature.h"

namespace jx::all_reduce {

namespace op {
inline const Signature kSum{"all_reduce", kInGroup};
inline const Signature kNorm{"all_reduce_norm", kInGroup};
inline const Signature kQuant{"all_reduce_norm_quant", kInGroup};
inline const Signature kExperts{"moe_all_reduce_norm", kInGroup};
inline const Signature kScatter{"reduce_scatter", kInGroup};
inline const Signature kScatterNorm{"all_reduce_norm_scattered", kInGroup};
inline const OpSet kNorms = kNorm | kQuant | kExperts | kScatterNorm;
inline const OpSet kWithRows = kNorms | kScatter;
}  // namespace op

namespace in {
using namespace op;
inline const Operand x{"x", {kSum, kFloats, From(0)}, {kWithRows, kFloats, From(1)}};
inline const Operand residual{"residual", {kNorms, Like(x) | kFloat32, From(1), kOptional}};
inline const Operand weight{"weight", {kNorms, Like(x) | kFloat32, From(1)}};
inline const Operand bias{"bias", {kNorms, Like(x) | kFloat32, From(1), kOptional}};
inline const Operand norm_bias{"norm_bias", {kNorms, Like(x) | kFloat32, From(1), kOptional}};
inline const Operand post_weight{"post_weight", {kNorms, Like(x) | kFloat32, From(1), kOptional}};
inline const Operand scale{"scale", {kQuant, kFloat32, From(1), kOptional}};
inline const Operand rows{"rows", {kExperts, kInt32, From(1)}};
inline const Operand gates{"gates", {kExperts, Like(x) | kFloat32, From(1)}};
inline const Operand shared{"shared", {kExperts, Like(x), From(1), kOptional}};
}  // namespace in

namespace out {
using namespace op;
// The format decides which.
inline constexpr Types kValueTypes = Only(DType::kE4M3) | Only(DType::kInt8) | Only(DType::kE2M1);
inline constexpr Types kScaleTypes = kFloat32 | Only(DType::kE8M0) | Only(DType::kE4M3);

inline const Result sum{"sum", {kSum, Like(in::x), From(0)}, {kWithRows, Like(in::x), From(1)}};
// The new residual, if the old one is float32 and x is not. `sum` is then only scratch memory.
inline const Result wide_sum{"wide_sum", {kNorms, kFloat32, From(1), kOptional}};
inline const Result normed{"normed",
                           {kNorm | kExperts | kScatterNorm, Like(in::x), From(1)},
                           {kQuant, Like(in::x), From(1), kOptional}};
inline const Result values{"values", {kQuant, kValueTypes, From(1)}};
inline const Result scales{"scales", {kQuant, kScaleTypes, From(1)}};
}  // namespace out

namespace setting {
using namespace op;
inline const Choice<int> shots{"shots", kSum | kNorm | kQuant | kExperts, {{"1", 1}, {"2", 2}}};
inline const Setting<int64_t> ranks{"ranks", kScatter | kScatterNorm};  // Who share the rows.
inline const Choice<bool> layer_norm{"norm", kNorms, {{"rms", false}, {"layer", true}}};
inline const Setting<double> eps{"eps", kNorms};
inline const Setting<double> weight_offset{"weight_offset", kNorms};
inline const Choice<Format> format{"format",
                                   kQuant,
                                   {{"fp8", Format::kFp8},
                                    {"int8", Format::kInt8},
                                    {"mxfp8", Format::kMxFp8},
                                    {"nvfp4", Format::kNvFp4}}};
inline const Setting<int64_t> group_size{"group_size", kQuant};
inline const Setting<int64_t> power_of_two{"power_of_two", kQuant, kOptional};
inline const Setting<int64_t> keep_normed{"keep_normed", kQuant};
}  // namespace setting

}  // namespace jx::all_reduce
