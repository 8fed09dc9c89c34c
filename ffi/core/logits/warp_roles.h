// Warp specialisation: a block with two roles, for the ops that are one launch. Its last warp, the
// control warp, reads the epoch and the settings, and talks to other blocks. The others, the
// workers, go straight to the logits. Each role is a `Block` of its own. The CPU's one thread has
// both.
#pragma once

#include "core/logits/block.h"

namespace jx::logits {

inline constexpr int kMostWorkers = 8;  // Warps.

template <class C>
concept WarpRolesLike =
    LogitsBlockLike<typename C::Workers> && LogitsBlockLike<typename C::ControlWarp> && requires {
      { +C::kAlone } -> std::same_as<int>;  // Whether the control warp has to do the work too.
      { C::IsControlWarp() } -> std::same_as<bool>;
      C::SyncRoles();  // A barrier of both roles.
    };

template <LogitsBlockLike Block>
JX_DEVICE int WarpIndex() {
  return uint32_t(Block::Thread()) / Block::kLanes;
}

template <LogitsBlockLike Block>
JX_DEVICE int WarpCount() {
  return uint32_t(Block::Threads()) / Block::kLanes;
}

// Maps the blocks of a grid to rows, `each` to a row, with no division on the device.
class BlockMap {
 public:
  explicit BlockMap(int each)
      : each_(each), reciprocal_(CeilDiv(uint64_t(1) << 31, uint64_t(each))) {}

  JX_HOST_DEVICE int RowOf(uint32_t block) const { return uint64_t(block) * reciprocal_ >> 31; }
  JX_HOST_DEVICE int PartOf(uint32_t block) const { return block - RowOf(block) * each_; }

 private:
  uint32_t each_, reciprocal_;
};

}  // namespace jx::logits
