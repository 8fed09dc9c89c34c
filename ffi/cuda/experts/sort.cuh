// Sorts the rows by expert. Every block does so for itself, and gets the same order.
#pragma once

#include "cuda/chain/roles.cuh"
#include "cuda/experts/launch.h"

namespace jx::experts {

static_assert(kMaxExperts <= kConsumerThreads, "a thread has an expert");

// What a tile multiplies: `count` positions from `first` on, by an expert's columns.
struct Tile {
  int expert, first, count, column;
};

// An expert's positions are cut into blocks of up to `kRows`.
template <int kRows>
struct SortedRows {
  struct alignas(8) Expert {
    uint16_t index, first, count, first_block;
  };

  Expert of_block[kMaxExperts + kMaxPositions / kRows];
  int32_t positions[kMaxPositions];      // Of each choice.
  float gates[kMaxTopKRows * kMaxTopK];  // Likewise, if the launch has logits.
  uint8_t rows[kMaxPositions];           // At each position.
  int end;                               // Of the positions.
  int warp_totals[2][kConsumerWarps];

  // The tiles that have the same weights are neighbours, so that they meet in L2.
  JX_DEVICE Tile TileAt(const Tiling& tiling, uint32_t tile) const {
    const Expert expert = of_block[tile / uint32_t(tiling.tiles)];
    const uint32_t parts = CeilDiv(uint32_t(expert.count), kRows);
    const uint32_t index = tile - expert.first_block * tiling.tiles;
    const int across = parts == 1 ? index : index / parts,
              skipped = (index - across * parts) * kRows;
    return {expert.index, expert.first + skipped, Min(kRows, expert.count - skipped),
            across * tiling.width * kTileColumns};
  }
};

// For each expert, a bit for each row that chose it, and its first position. It is not needed once
// the rows are sorted.
struct SortScratch {
  uint32_t chosen[kMaxRoutedRows / 32][kMaxExperts];
  uint16_t first[kMaxExperts];
};

struct Prefix {
  int before, total;
};

// Over the consumers, with one barrier.
JX_DEVICE Prefix PrefixSum(int value, int (&warp_totals)[kConsumerWarps]) {
  const int lane = Consumers::Lane(), warp = Consumers::Warp();
  int sum = value;
  JX_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const int lower = __shfl_up_sync(~0u, sum, distance);
    if (lane >= distance) sum += lower;
  }
  if (lane == 31) warp_totals[warp] = sum;
  Consumers::Sync();
  const int of_warp = lane < kConsumerWarps ? warp_totals[lane] : 0;
  return {sum - value + __reduce_add_sync(~0u, lane < warp ? of_warp : 0),
          __reduce_add_sync(~0u, of_warp)};
}

// By the consumers. Its loads are in flight from when it is made.
class Sorter {
 public:
  JX_DEVICE explicit Sorter(const Routing& routing)
      : routing_(routing), first_expert_(routing.ReadFirstExpert()) {
    JX_UNROLL
    for (int i = 0; i < kChoices; i++) {
      ids_[i] = routing.ids && Choice(i) < routing.choices() ? routing.ids[Choice(i)] : -1;
    }
    if (routing.sizes && int(threadIdx.x) < routing.experts) size_ = routing.ReadSize(threadIdx.x);
  }

  // Returns the count of blocks. `sorted` is complete after the next barrier.
  template <int kRows>
  JX_DEVICE int Sort(SortedRows<kRows>& sorted, SortScratch& scratch) {
    const int expert = threadIdx.x;
    if (routing_.is_mixture()) size_ = CountRows(sorted.positions, scratch);
    const Prefix positions = PrefixSum(size_, sorted.warp_totals[0]);
    const int end = Min(positions.total, routing_.choices()), first = Min(positions.before, end);
    const int count = Min(size_, end - first), parts = CeilDiv(count, kRows);
    scratch.first[expert] = first;
    const Prefix blocks = PrefixSum(parts, sorted.warp_totals[1]);
    JX_NO_UNROLL
    for (int part = 0; part < parts; part++) {
      sorted.of_block[blocks.before + part] = {uint16_t(expert), uint16_t(first), uint16_t(count),
                                               uint16_t(blocks.before)};
    }
    if (expert == 0) sorted.end = end;
    if (routing_.is_mixture()) Place(sorted, scratch);
    return blocks.total;
  }

 private:
  static constexpr int kChoices = kMaxPositions / kConsumerThreads;  // For each thread.

  static JX_DEVICE int Choice(int i) { return threadIdx.x + i * kConsumerThreads; }
  JX_DEVICE int RowOf(int i) const { return Choice(i) / uint32_t(routing_.per_row); }

  // Those that chose this thread's expert. With logits, `chosen` has the ids after the barrier.
  JX_DEVICE int CountRows(const int32_t* chosen, SortScratch& scratch) {
    const int words = CeilDiv(routing_.rows, 32);
    JX_NO_UNROLL
    for (int word = 0; word < words; word++) scratch.chosen[word][threadIdx.x] = 0;
    Consumers::Sync();
    JX_UNROLL
    for (int i = 0; i < kChoices; i++) {
      if (routing_.logits && Choice(i) < routing_.choices()) ids_[i] = chosen[Choice(i)];
      const int expert = ids_[i] = routing_.ExpertOf(ids_[i], first_expert_);
      if (expert >= 0) atomicOr(&scratch.chosen[RowOf(i) / 32][expert], 1u << RowOf(i) % 32);
    }
    Consumers::Sync();
    int count = 0;
    JX_NO_UNROLL
    for (int word = 0; word < words; word++) count += __popc(scratch.chosen[word][threadIdx.x]);
    return count;
  }

  // A row that chose an expert twice has one position for both choices.
  template <int kRows>
  JX_DEVICE void Place(SortedRows<kRows>& sorted, const SortScratch& scratch) const {
    JX_UNROLL
    for (int i = 0; i < kChoices; i++) {
      int position = ids_[i];
      if (const int expert = ids_[i]; expert >= 0) {
        const int row = RowOf(i);
        position = scratch.first[expert] +
                   __popc(scratch.chosen[row / 32][expert] & ((1u << row % 32) - 1));
        JX_NO_UNROLL
        for (int word = 0; word < row / 32; word++)
          position += __popc(scratch.chosen[word][expert]);
        sorted.rows[position] = row;
      }
      sorted.positions[Choice(i)] = position;
    }
  }

  const Routing& routing_;
  const uint32_t first_expert_;
  int32_t ids_[kChoices];  // After `CountRows`, the rank's own numbers of those experts.
  int size_ = 0;
};

}  // namespace jx::experts
