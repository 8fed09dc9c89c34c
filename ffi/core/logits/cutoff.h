// `cutoff`: the last token that top-k or top-p keeps of each row. `jx.jit` masks a program's logits
// with it, in place of the program's sort.
#pragma once

#include "core/logits/stats.h"
#include "core/logits/support.h"
#include "core/logits/top.h"

namespace jx::logits {

struct Cutoff {
  static constexpr bool kSearches = true;
  TileStats stats;
  PerRow<int> top_k;  // Exactly one of these two is present.
  PerRow<float> top_p;
  int vocab;
  float* values;
  int* ids;

  static Cutoff Of(const Call& call, const Peers& peers) {
    Peers place = peers;
    if (call[setting::reversed]) place.rank = peers.size - 1 - peers.rank;
    const bool by_k = call.Has(in::top_k);
    return {{Shard::Of(call, place), {}, {}, true},
            by_k ? PerRow<int>::Of(call[in::top_k]) : PerRow<int>{},
            by_k ? PerRow<float>{} : PerRow<float>::Of(call[in::top_p]),
            int(call[setting::vocab]),
            call[out::values].as<float>(),
            call[out::ids].as<int>()};
  }

  Longest LongestMessage() const { return {kLongestList, kBinsLength}; }

  template <LogitsBlockLike Block>
  JX_DEVICE void operator()(const RowBlock<Block>& block) const {
    const int index = block.row.index;
    const int k = top_k.values ? Min(Max(top_k[index], 1), vocab) : 0;
    const RowFilters row{1, k ? 1 : top_p[index], 0, 0, Order::kMinPFirst};
    Distribution from = Distribution::Of(row, Noise{});
    from.whole = block.Summarise(kLog2E, true, row.Checksum(from.noise, k)).summary;
    const bool valid = k ? !from.whole.has_nan() : from.whole.mass > 0 && row.valid();

    Key last = 0;
    if (valid) {
      const int listed = !k ? ListedForSupport(row, from, vocab) : k <= kLongestList ? k : 0;
      if (listed) ListTop(block, listed, from.whole.key());
      if (!k) {
        last = FindSupport(block, row, from, vocab).threshold;
      } else {
        last = listed ? block.scratch.items[k - 1].key : Kth(block, k, from.whole.key());
      }
    }
    if (Block::Thread() != 0 || block.team.block_in_row() != 0) return;
    values[index] = valid && block.team.ok() ? ValueOf(last) : NaN();
    ids[index] = valid && block.team.ok() ? IdOf(last) : -1;
  }

 private:
  // The key of the k-th token of the whole row, which may be at -inf.
  template <LogitsBlockLike Block>
  static JX_DEVICE Key Kth(const RowBlock<Block>& block, int k, Key top) {
    return Select(block, k, kExactKey, ThresholdAt(-INFINITY), top, true, [&](Key low, auto count) {
      ForEachTile<Block>(block.row, low, 0, 1, [&](const Tile<Block>& tile) {
        JX_UNROLL
        for (int i = 0; i < tile.kSize; i++) {
          if (block.row.Holds(tile.id(i))) count(KeyOf(tile.logits[i], tile.id(i)));
        }
      });
    });
  }
};

}  // namespace jx::logits
