// Which rows go to which experts, in a launch whose weights have an axis of experts.
//
// Such a launch is a mixture of experts, which has two stages, or one `ragged_dot`. Its matmuls see
// the rows sorted by expert, with a copy of a row for each expert that the row chose. A *position*
// is a place in that order.
#pragma once

#include "core/number.h"

namespace jx::chain {

inline constexpr int kMaxExperts = 512;  // On a rank.
inline constexpr int kMaxRoutedRows = 256, kMaxPositions = 2048;
// Of a launch that chooses from logits, which are for at most `kMaxExperts`.
inline constexpr int kMaxTopKRows = 64, kMaxTopK = 16;

// What a row's choice has in place of an expert or a position. `Row::Combine` reads both.
inline constexpr int32_t kNotHeld = -1, kOutOfRange = -2;

struct Routing {
  // A launch has one of these three.
  const int32_t* ids;       // `[rows, per_row]`.
  const std::byte* logits;  // `[rows, all_experts]`. A row chooses its `per_row` highest.
  const int32_t* sizes;     // Each expert's count of rows, which are sorted already.
  bool fp32_logits;
  const int32_t* first_expert;
  int rows, per_row;
  int experts, all_experts;  // This rank's, and all ranks'. Both are 0 in a dense launch.
  float limit;               // Of the clamped SwiGLU.
  float bias_share;          // This rank's part of the down projection's bias.

  JX_HOST_DEVICE bool is_mixture() const { return ids || logits; }
  JX_HOST_DEVICE int choices() const { return rows * per_row; }
  JX_HOST_DEVICE uint32_t ReadFirstExpert() const { return first_expert ? *first_expert : 0; }
  JX_HOST_DEVICE int ReadSize(int expert) const { return Max(0, Min(sizes[expert], rows)); }

  // A logit as an integer in the order of `lax.top_k`, which has NaN at both ends. It is never 0.
  template <NumberLike Logit>
  JX_DEVICE uint32_t ReadKey(int row, int expert) const {
    const uint32_t bits = BitCast<uint32_t>(LoadElement<Logit>(logits, row * all_experts + expert));
    return Max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
  }
  static JX_HOST_DEVICE float LogitOf(uint32_t key) {
    return BitCast<float>(key >> 31 ? key & 0x7fffffff : ~key);
  }

  // Among this rank's.
  JX_HOST_DEVICE int32_t ExpertOf(int32_t id, uint32_t first) const {
    if (id < 0 || id >= all_experts) return id == -1 ? kNotHeld : kOutOfRange;
    return id - first < uint32_t(experts) ? int32_t(id - first) : kNotHeld;
  }
};

}  // namespace jx::chain
