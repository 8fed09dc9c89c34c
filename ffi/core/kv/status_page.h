// What the hosts need of a link while a kernel waits. It lies in pinned host memory, where no copy
// is needed to reach it, unless the link spans hosts.
#pragma once

#include "core/kv/block.h"
#include "core/kv/work.h"

namespace jx::kv {

// A side that is closed starts no new call, though what it has sent can still be received. One that
// is lost may have stopped anywhere, so nobody waits for it, even if it has the lock.
enum Presence : uint32_t { kHere, kClosed, kLost };

struct Counts {
  uint64_t requests, used[2], pages_sent, subpages_received, overflows, evictions, refusals;
  uint64_t top;  // Every slot from here on is free.
};

// Both sides' presence, from one load.
struct Presences {
  uint64_t bits;

  JX_DEVICE Presence operator[](int side) const { return Presence(bits >> 32 * side); }
  JX_DEVICE bool BothAreHere() const { return bits == 0; }
};

struct StatusPage {
  uint32_t presence[2];
  uint8_t finished[2][kMaxReplicas];  // 1 for each side's replicas that have closed.
  Counts counts[kMaxReplicas];        // Each queue's, as of the last call that changed them.
  // By source replica, in a link between hosts: see round_trip.h.
  uint32_t round_trips_asked[kMaxReplicas], round_trips_made[kMaxReplicas];

  static size_t OffsetOfPresence(int side) {
    return offsetof(StatusPage, presence) + side * sizeof(Presence);
  }

  // A GPU takes over a microsecond for it, so a call looks once, and then only in a long wait.
  template <KvBlockLike Block>
  JX_DEVICE Presences Look() const {
    return {Block::Load(reinterpret_cast<const uint64_t*>(presence))};
  }

  template <KvBlockLike Block>
  JX_DEVICE bool HasClosed(int side, int replica) const {
    const uint32_t* words = reinterpret_cast<const uint32_t*>(finished[side]);
    return Block::Load(words + replica / 4) >> replica % 4 * 8 & 1;
  }

  template <KvBlockLike Block>
  JX_DEVICE void MarkLost(int side) {
    Block::Store(&presence[side], uint32_t(kLost));
  }

  // For one thread, under the lock.
  template <KvBlockLike Block>
  JX_DEVICE void Show(int queue, const Counts& current) {
    struct Words {
      uint64_t words[sizeof(Counts) / sizeof(uint64_t)];
    } const shown = BitCast<Words>(Counts(current));
    uint64_t* to = &counts[queue].requests;
    JX_UNROLL
    for (uint64_t word : shown.words) Block::Store(to++, word);
  }
};

}  // namespace jx::kv
