// What a send does beyond the usual in a link between hosts, so that its status is as on one host.
//
// There the source's directory keeps each request until it hears that the target has received it.
// That news may be on its way. So a send that would be refused, or would evict, first has the proxy
// make a round trip to the target. Only a replica's first rank takes part.
#pragma once

#include "core/kv/send.h"

namespace jx::kv {

inline constexpr uint64_t kRoundTripNs = 1'000'000'000;

// A barrier. A rank whose group has closed or failed must not touch the link's memory.
template <KvBlockLike Block>
JX_DEVICE bool LeadsOpenGroup(const Transfer& t) {
  return t.peers.rank == 0 &&
         Block::All(Block::Load(&t.peers.control->state) == t.peers.generation);
}

// For one thread. While the target is stalled, only the first send waits for it.
template <KvBlockLike Block>
JX_DEVICE void AwaitRoundTrip(const Transfer& t) {
  uint32_t* asked = &t.status_page->round_trips_asked[t.Replica()];
  const uint32_t* made = &t.status_page->round_trips_made[t.Replica()];
  const uint32_t before = Block::Load(asked);
  if (Block::Load(made) != before) return;
  Block::StoreRelease(asked, before + 1);
  // The other ranks wait for this one for a whole timeout, in which two of these may fall.
  const uint64_t deadline = Block::Now() + Min(t.timeout_ns / 2, +kRoundTripNs);
  WaitUntil<Block>(
      t.ClientOf(0), deadline, [&] { return Block::LoadAcquire(made) != before; },
      [](Presences sides) { return !sides.BothAreHere(); });
}

// Under the lock. True if the queue lacks room for its entries, or has or has evicted one's id.
template <KvBlockLike Block>
JX_DEVICE bool IsContended(const Transfer& t, const LockClient& client) {
  const Directory& directory = client.directory;
  int32_t& wanted = NewTally<Block>();
  bool is_clear = true;
  Window<Block> window(t, client.queue);
  JX_NO_UNROLL
  do {
    LookUp<Block>(directory, window);
    directory.evicted().Visit<Block>(LedgerOf<Block>().evictions, [&](int32_t request) {
      is_clear &= window.Find(request) < 0;
      return false;
    });
    window.ForEachEntry([&](int32_t, const Entry& entry) {
      if (entry.status != kPending) return;
      is_clear &= !entry.is_present;
      Block::AtomicAdd(&wanted, Max(entry.listed, 1));
    });
  } while (window.Advance());
  return !Block::All(is_clear) || wanted > FreeRoom<Block>(directory).device;
}

struct BeforeNetworkSend {
  template <KvBlockLike Block>
  static JX_DEVICE void Run(const Transfer& t) {
    if (!LeadsOpenGroup<Block>(t)) return;
    const bool is_up = Block::Thread() != 0 || t.status_page->Look<Block>().BothAreHere();
    const uint32_t queues = Block::All(is_up) ? Summarise<Block>(t).queues : 0;
    bool is_contended = false;
    JX_NO_UNROLL
    for (int32_t queue = 0; queue < t.replicas[kTarget] && !is_contended; queue++) {
      if (!(queues >> queue & 1)) continue;
      const LockClient client = t.ClientOf(queue);
      Lock<Block>().Run(client,
                        [&] { return is_contended = IsContended<Block>(t, client), false; });
    }
    if (Block::Thread() != 0) return;
    t.was_contended() = is_contended;
    if (is_contended) AwaitRoundTrip<Block>(t);
  }
};

// In get mode: once the send has returned, the target knows which requests count as evicted.
struct AfterNetworkSend {
  template <KvBlockLike Block>
  static JX_DEVICE void Run(const Transfer& t) {
    if (!LeadsOpenGroup<Block>(t) || Block::Thread() != 0) return;
    if (t.work->status == kOk && t.was_contended()) AwaitRoundTrip<Block>(t);
  }
};

}  // namespace jx::kv
