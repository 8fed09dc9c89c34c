// How the factors of a product come to shared memory.
#pragma once

#include "core/all_reduce/arguments.h"
#include "cuda/block.cuh"

namespace jx::all_reduce {

// A slab is 16 rows of `w`, each a line of 64 columns.
inline constexpr int kLine = 64, kLineBytes = 128, kSlabRows = 16;
inline constexpr int kProductWarps = 8, kMultipliers = kProductWarps * cuda::Block::kLanes;
static_assert(kMostProductRows == 16, "one matrix instruction takes all rows");

struct ProductPlan {
  int shift;   // A tile is one line wide, or if this is 1, two.
  int step;    // The rows of `w` that a block takes at once.
  int stride;  // The columns from one of a block's tiles to the next.
  int stages;  // `Ring::kShallow` or `Ring::kDeep`.

  // A block past those that have tiles starts past the last column.
  JX_DEVICE int FirstColumn(const Arguments& a) const {
    const int column = cuda::Block::Index() * kLine << shift;
    return column < stride ? column : a.hidden;
  }
};

// Each warp fetches its own slabs, with the matching columns of `x`, and so waits for no other.
// What lies past the edge of `w`, or past the depth of `x`, comes as zeros.
class Ring {
 public:
  static constexpr int kShallow = 3, kDeep = 6, kSlabBytes = kSlabRows * kLineBytes;
  static constexpr int kStageBytes = kSlabBytes + kMostProductRows * 2 * sizeof(Vector);
  static JX_HOST_DEVICE int Bytes(int stages) { return kProductWarps * stages * kStageBytes; }

  // Where a vector lies in a stage. Vectors change places so that eight rows of one column fall
  // in different banks.
  static JX_DEVICE uint32_t Weight(uint32_t row, uint32_t vector) {
    return row * kLineBytes + (vector ^ row % 8) * sizeof(Vector);
  }
  static JX_DEVICE uint32_t Input(uint32_t row, uint32_t vector) {
    return kSlabBytes + (2 * row + (vector ^ row / 4 % 2)) * sizeof(Vector);
  }

  JX_DEVICE Ring(const ProductPlan& plan, const Arguments& a, std::byte* shared)
      : plan_(plan), a_(a), column_(plan.FirstColumn(a)) {
    stage_ = first_ = cuda::ptx::SharedAddress(shared) + Block::Warp() * plan_.stages * kStageBytes;
    Aim();
    if (Block::Warp() >= kProductWarps) return;
    JX_NO_UNROLL
    for (int i = 1; i < plan_.stages; i++) Fetch();
  }

  // The address of the next stage, once it is full. The last one is given up.
  JX_DEVICE uint32_t Next() {
    __syncwarp();
    Fetch();
    plan_.stages == kDeep ? cuda::ptx::AwaitFetches<kDeep - 1>()
                          : cuda::ptx::AwaitFetches<kShallow - 1>();
    __syncwarp();
    return stage_;
  }

 private:
  using Block = cuda::Block;

  // Points this lane at its first vectors of the tile at `column_`.
  JX_DEVICE void Aim() {
    const uint32_t line = Block::Warp() >> (3 - plan_.shift),
                   k = Block::Warp() * kSlabRows & (plan_.step - 1);
    const int column = column_ + line * kLine + Block::Lane() % 8 * 8;
    w_ = a_.w + 2 * size_t((k + Block::Lane() / 8) * a_.hidden + column);
    x_ = a_.x + 2 * (size_t(Block::Lane() / 2) * a_.depth + k + Block::Lane() % 2 * 8);
    left_ = a_.depth - k;
    end_ = -int(k);
    has_column_ = column < a_.hidden;
  }

  // The depth is a multiple of 8, so each half of a slab is all inside the matrix or all outside.
  JX_DEVICE void Fetch() {
    if (column_ < a_.hidden) {
      JX_UNROLL
      for (uint32_t i = 0; i < kSlabRows; i += 4) {
        const uint32_t to = stage_ + (w_slot_ ^ i % 8 * sizeof(Vector)) + i * kLineBytes;
        cuda::ptx::FetchOnce(to, w_ + i * 2 * a_.hidden, has_column_ && left_ > int(i / 8 * 8));
      }
      if (Block::Lane() / 2 < a_.rows)
        cuda::ptx::Fetch(stage_ + x_slot_, x_, left_ > int(Block::Lane() % 2 * 8));
      w_ += uint32_t(2 * plan_.step * a_.hidden), x_ += 2 * plan_.step;
      if ((left_ -= plan_.step) <= end_) column_ += plan_.stride, Aim();
    }
    cuda::ptx::CommitFetches();
    stage_ += kStageBytes;
    if (stage_ == first_ + plan_.stages * kStageBytes) stage_ = first_;
  }

  const ProductPlan& plan_;
  const Arguments& a_;
  const uint32_t w_slot_ = cuda::ptx::Opaque(int(Weight(Block::Lane() / 8, Block::Lane() % 8)));
  const uint32_t x_slot_ = cuda::ptx::Opaque(int(Input(Block::Lane() / 2, Block::Lane() % 2)));
  uint32_t first_, stage_;  // The next to be filled is the one that was filled longest ago.
  const std::byte *w_, *x_;
  int column_, left_, end_;  // The rows of `w` from this warp's next slab on, and that at the end.
  bool has_column_;
};

}  // namespace jx::all_reduce
