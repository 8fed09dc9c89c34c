// Which SM computes which tile of a matmul with few rows, for any number of SMs.
//
// Tiles are dealt out in waves, so that at any moment the SMs read neighbouring columns of the same
// rows of the weights. If the last wave would leave most SMs idle, its tiles are split along K.
#pragma once

#include "core/portable.h"

namespace jx::gemm {

// A step of the main loop takes 64 columns and 128 of K, in two boxes of 64 x 64.
inline constexpr int kBox = 64, kStepK = 2 * kBox;

// How a step of the input lies in shared memory. Up to 16 rows it is one box, whose rows are padded
// to spread them over the banks. With more it is two swizzled boxes, as `wgmma` needs.
template <int kRows>
struct InputStep {
  static constexpr bool kSwizzled = kRows > 16;
  static constexpr int kBoxK = kSwizzled ? kBox : kStepK + 8, kBoxBytes = kRows * kBoxK * 2;
  static constexpr int kBoxes = kSwizzled ? 2 : 1, kBytes = kBoxes * kBoxBytes;
};

// A tile, or one slice of its K.
struct Work {
  int tile, first_step, steps;
  int slice, slices;
};

struct Schedule {
  int steps;        // In a tile.
  int whole_tiles;  // The first ones, which are not split.
  int split_tiles, slices, slice_steps;
  int blocks;  // Those that have work: the first ones of the grid.

  // `boxes_saved` is how many boxes a split must take off a block's path to pay for its reduction.
  static JX_HOST_DEVICE Schedule Of(int tiles, int k, int matrices, int sms, int max_slices,
                                    int boxes_saved) {
    const int steps = CeilDiv(k, kStepK), rest = tiles % sms;
    const int slice_steps = CeilDiv(steps, rest ? Min(sms / rest, max_slices) : 1);
    if (2 * matrices * (steps - slice_steps) < boxes_saved) {
      return {steps, tiles, 0, 1, steps, Min(tiles, sms)};
    }
    const int slices = CeilDiv(steps, slice_steps);
    return {steps, tiles - rest, rest, slices, slice_steps, tiles > rest ? sms : rest * slices};
  }

  // Calls `body(work)` for each piece of a block's work. Only the last piece can be a slice.
  template <class Body>
  JX_HOST_DEVICE void ForEach(int block, Body body) const {
    if (block >= blocks) return;
    JX_NO_UNROLL
    for (int turn = block; turn < whole_tiles + split_tiles * slices; turn += blocks) {
      Work work{turn, 0, steps, 0, 1};
      if (turn >= whole_tiles) {
        const int slice = block / split_tiles, first = slice * slice_steps;
        work = {turn - slice * split_tiles, first, Min(slice_steps, steps - first), slice, slices};
      }
      body(work);
    }
  }
};

}  // namespace jx::gemm
