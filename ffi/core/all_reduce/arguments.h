// The arguments of one launch of the all-reduce family, and their decoding.
#pragma once

#include <functional>

#include "core/all_reduce/slot_map.h"
#include "core/call.h"

namespace jx::all_reduce {

enum class Format : uint8_t { kNone, kFp8, kInt8, kMxFp8, kNvFp4 };

// An operand in x's type or in float32, shared by all rows unless vmap gave each its own.
struct Parameter {
  const std::byte* data;
  bool fp32;  // Float32.
  uint32_t stride;
};

// A rank's row is the gated sum of some rows of `x`, plus a row of `shared`.
struct Experts {
  bool present;
  const int32_t* rows;
  Parameter gates;
  const std::byte* shared;
  int per_token;
  int64_t count;  // The rows of `x`.
};

// How the normalised rows are quantised, and where to.
struct QuantParams {
  Format format;
  bool power_of_two;  // Computed float32 scales are rounded up to one.
  int group;
  Parameter scale;  // If it was given.
  std::byte* values;
  std::byte* scales;

  JX_HOST_DEVICE int value_bits() const { return format == Format::kNvFp4 ? 4 : 8; }
  JX_HOST_DEVICE int scale_bytes() const {
    return format == Format::kFp8 || format == Format::kInt8 ? 4 : 1;
  }
};

struct Arguments {
  int rows, hidden;
  int last_hidden;  // A plain sum is cut into rows too, and its last may be short.
  int vectors;      // In a row.
  bool aligned;     // Every row of every array is whole vectors.
  SlotMap slot_map;

  const std::byte* x;
  const std::byte* residual;
  Parameter weight;  // Null for a plain sum.
  std::byte* sum;    // Or the new residual.
  std::byte* normed;
  float eps, weight_offset, inverse_hidden;
  bool layer_norm;

  QuantParams quant;

  Parameter bias, norm_bias;
  Experts experts;

  Parameter post_weight;
  std::byte* wide_sum;  // The new residual, if the residual is float32 and x is not.

  // Not 0 if each rank adds up only its own shard of the rows. `x` and `normed` then have every
  // rank's shard, this far apart, and point into this rank's. The rest have only this rank's.
  int64_t shard_bytes;

  bool extended() const { return post_weight.data || wide_sum; }
};

// What a kernel knows of its launch at compile time. Time follows the instructions that a warp
// runs, so the common launches get kernels of their own.
template <int Ranks, bool TwoShot>
struct StaticConfig {
  static constexpr int kRanks = Ranks;
  static constexpr bool kTwoShot = TwoShot, kStatic = true, kAligned = true, kExtended = false;

  static bool Describes(const Peers& peers, const Arguments& a) {
    return peers.size == Ranks && a.slot_map.two_shot == TwoShot && a.aligned && !a.layer_norm &&
           !a.bias.data && !a.norm_bias.data && !a.experts.present && !a.weight.stride;
  }
};

template <bool Aligned>
struct DynamicConfig {
  static constexpr int kRanks = 0;
  static constexpr bool kTwoShot = false, kStatic = false, kAligned = Aligned, kExtended = false;
};

// A launch with a post-norm or a float32 residual. No other kernel knows of them.
struct ExtendedConfig : DynamicConfig<true> {
  static constexpr bool kExtended = true;
};

// Calls `launch` for each piece of the call that fits the workspace. All ranks cut alike. A piece
// of several rows also has at most `most_vectors`.
void ForEachPiece(const Call& call, const Peers& peers,
                  const std::function<void(const Arguments&)>& launch,
                  int64_t most_vectors = INT64_MAX);

}  // namespace jx::all_reduce
