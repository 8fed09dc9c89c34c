// Whether a rank's earlier calls may have given a failed call's results.
#pragma once

#include "core/block.h"
#include "core/layout.h"

namespace jx::failure {

// A peer raises the alarm before its failed call ends. So the alarm also covers what reaches this
// rank from that call through XLA's collectives. The header is gone once the group has closed.
template <BlockLike Block>
JX_DEVICE bool HasFailed(const Peers& peers) {
  return Block::Load(&peers.control->state) != peers.generation ||
         Block::Load(&peers.header()->alarm) != 0;
}

}  // namespace jx::failure
