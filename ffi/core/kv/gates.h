// The workspaces that share a program with a link's sends. A failed call leaves NaN in the pages,
// so while one of these has failed, a send delivers nothing.
#pragma once

#include "core/kv/block.h"
#include "core/layout.h"

namespace jx::kv {

inline constexpr int kMaxGates = 32;

// One device's. The kernel reads them, since no handler runs when a CUDA graph is replayed.
struct Gates {
  const uint32_t* states[kMaxGates];
  uint32_t failed[kMaxGates];  // The value of each state after a failure.
  int32_t count;

  // Of the workspaces that are open on the device.
  static Gates Of(int64_t link, int ordinal);
  // Both name groups by their keys. The list replaces the link's last.
  static void Set(int64_t link, const int64_t* workspaces, size_t count);

  // This thread's vote.
  template <KvBlockLike Block>
  JX_DEVICE bool SeesFailure() const {
    bool any = false;
    JX_NO_UNROLL
    for (int i = Block::Thread(); i < count; i += Block::Threads()) {
      any |= Block::Load(states[i]) == failed[i];
    }
    return any;
  }
};

}  // namespace jx::kv
