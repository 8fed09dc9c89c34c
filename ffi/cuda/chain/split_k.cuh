// The reduction of a tile whose K is split over several blocks of one rank.
//
// It is a reduce-scatter by rows through the rank's own Lamport buffer. Each row of the tile is
// finished by the block of one slice, which adds the float32 sums in the order of the slices.
#pragma once

#include "core/chain/epilogue.h"
#include "cuda/chain/launch.h"

namespace jx::chain {

inline constexpr int kMaxSlices = 8;

// What a lane has of a row: the sums of two columns, from the even and from the odd warpgroups.
struct LaneSums {
  Pair even, odd;
};

inline int64_t SlotsOfSplitK(const gemm::Schedule& of, int rows) {
  return int64_t(of.split_tiles) * rows * of.slices * 32;
}

template <class Block>
class SplitK {
 public:
  JX_DEVICE SplitK(Exchange<Block>& exchange, const StageGrid& grid, const gemm::Work& work,
                   int rows, int lane)
      : exchange_(exchange),
        first_slot_(grid.slice_slots + lane +
                    (work.tile - grid.schedule.whole_tiles) * rows * work.slices * 32),
        slice_(work.slice),
        slices_(work.slices) {}

  JX_DEVICE void Send(int row, const LaneSums& sums) const {
    exchange_.Send(exchange_.rank(), Slot(row, slice_), Sanitize(BitCast<Vector>(sums)));
  }

  // The finishing block has sent its own sums too, which keeps this loop short.
  JX_DEVICE LaneSums Total(int row) const {
    constexpr int kBatch = 4;  // The slices whose loads are in flight at once.
    Floats<Float32> total{};
    JX_NO_UNROLL
    for (int first = 0; first < slices_; first += kBatch) {
      Vector parts[kBatch] = {};
      exchange_.ReceiveAll(parts, exchange_.rank(), Slot(row, first), 32,
                           [&](int i) { return first + i < slices_; });
      JX_UNROLL
      for (const Vector& part : parts) total = total + BitCast<Floats<Float32>>(part);
    }
    return BitCast<LaneSums>(total);
  }

 private:
  JX_DEVICE uint32_t Slot(int row, int slice) const {
    return first_slot_ + (row * slices_ + slice) * 32;
  }

  Exchange<Block>& exchange_;
  const uint32_t first_slot_;
  const int slice_, slices_;
};

}  // namespace jx::chain
