// The workspaces of a device, as its sends see them. A failed call leaves NaN in the pages, so
// while one of these workspaces has failed, no send from the device delivers anything.
//
// The list lies in the device's memory. No handler runs when a CUDA graph is replayed, and the
// graph may be older than a workspace.
#pragma once

#include "core/kv/block.h"
#include "core/member.h"

namespace jx::kv {

// A control block is never freed, so it keeps its entry. Generations are never reused, so the entry
// of a closed workspace matches nothing.
struct Gate {
  uint32_t failed;  // The value of the state after a failure. 0 ends the list.
  const uint32_t* state;
};

// Adds a workspace's member to its device's list.
void AddGate(const Member& workspace);
// The list, which lasts as long as the process. It takes device memory from the first call on.
std::shared_ptr<Segment> GatesOf(Device& device);

// This thread's vote. The last warp looks, since the first has the call's own lists to load.
template <KvBlockLike Block>
JX_DEVICE bool SeesFailure(const Gate* gates) {
  const int lane = Block::Threads() - 1 - Block::Thread();
  if (!gates || lane >= Block::kLanes) return false;
  JX_NO_UNROLL
  for (const Gate* gate = gates + lane;; gate += Block::kLanes) {
    const uint32_t failed = Block::LoadAcquire(&gate->failed);
    if (!failed) return false;
    if (Block::Load(gate->state) == failed) return true;
  }
}

}  // namespace jx::kv
