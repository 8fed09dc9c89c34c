// The masses of the tokens at or above a few thresholds.
#pragma once

#include "core/logits/shard.h"

namespace jx::logits {

inline constexpr int kThresholds = 3;
struct Thresholds {
  Key of[kThresholds];
};
struct alignas(16) Masses {
  float of[4];
};

struct AddMasses {
  JX_HOST_DEVICE Masses operator()(const Masses& a, const Masses& b) const {
    return {a.of[0] + b.of[0], a.of[1] + b.of[1], a.of[2] + b.of[2], 0};
  }
};

// One thread's sums. A logit weighs 2 to the power of `(logit - shift) * scale`.
class MassSums {
 public:
  JX_DEVICE MassSums(const Thresholds& thresholds, float shift, float scale)
      : shift_(shift), scale_(scale) {
    JX_UNROLL
    for (int f = 0; f < kThresholds; f++) bars_[f] = ThresholdTest::Of(thresholds.of[f]);
  }

  template <LogitsBlockLike Block, class TileOrChunk>
  JX_DEVICE void Add(const TileOrChunk& tile) {
    // Which tokens tie with a threshold depends on their ids, but changes in one tile at most.
    auto add = [&](auto place) {
      Masses part{};
      JX_UNROLL
      for (int i = 0; i < tile.kSize; i++) {
        const float logit = tile.logits[i];
        const float weight = Block::Exp2((fminf(logit, kLargest) - shift_) * scale_);
        JX_UNROLL
        for (int f = 0; f < kThresholds; f++) {
          if (logit >= bars_[f].Least(tile.id(place(i)))) part.of[f] += weight;
        }
      }
      sums_ = AddMasses{}(sums_, part);
    };
    bool changes = false;
    JX_UNROLL
    for (const ThresholdTest& bar : bars_) changes |= uint32_t(bar.last_id) - tile.start < kTile;
    changes ? add([](int i) { return i; }) : add([](int) { return 0; });
  }

  JX_DEVICE const Masses& own() const { return sums_; }

 private:
  ThresholdTest bars_[kThresholds];
  const float shift_, scale_;
  Masses sums_{};
};

}  // namespace jx::logits
