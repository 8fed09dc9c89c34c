// Dropping a request, which either side may do. It is a call with nothing to move or close.
#pragma once

#include "core/kv/side_ranks.h"

namespace jx::kv {

// All of a side's replicas make the call. The queue's own does the work, or the source's first.
// The status is kOk in a replica that has dropped a request.
struct Release {
  template <KvBlockLike Block>
  static JX_DEVICE void Run(const Transfer& t) {
    SideRanks<Block>(t).Open([&](uint32_t, Presences, Lock<Block>& lock) {
      const int32_t request = t.entries.requests[0], queue = t.QueueOf(0);
      const LockClient client = t.ClientOf(queue);
      bool dropped = false;
      auto drop = [&] {
        return dropped = client.directory.Forget<Block>(request, t.cancels), true;
      };
      const bool is_bad = request < 0 || t.HasBadQueue(0);
      const bool acts = !is_bad && t.Replica() == (t.side == kTarget ? queue : 0);
      if (acts && !lock.Run(client, drop)) return kBroken;
      if (Block::Thread() == 0)
        t.entries.statuses[0] = is_bad ? kBadIndex : dropped ? kOk : kNotReady;
      return kNotReady;
    });
  }
};

}  // namespace jx::kv
