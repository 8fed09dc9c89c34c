// The directory's half of a send: finding room for requests, and publishing them once copied.
//
// A queue's entries are all admitted under one hold of the lock. Until that ends their slots count
// as ready, so that a later entry can evict an earlier one, as a later call would.
#pragma once

#include "core/kv/evict.h"
#include "core/kv/publish.h"
#include "core/kv/side_ranks.h"
#include "core/kv/window.h"

namespace jx::kv {

// A run of a window's entries that needs no eviction.
struct Admitted {
  int32_t end;
  int32_t slots[2];  // By tier.
  Demand next;       // Of the entries from `end` on that one eviction might serve.
};

// Marks the entries whose ids are in use or cancelled. True if any is in use. A barrier.
template <KvBlockLike Block>
JX_DEVICE bool LookUp(const Directory& directory, const Window<Block>& window) {
  window.ForEachEntry([](int32_t, Entry& entry) { entry.is_present = entry.is_in_ring = false; });
  Block::Sync();
  bool none = true;
  directory.ForEachUsed<Block>([&](int32_t, const Slot& slot) {
    if (const int32_t i = window.Find(slot.request); i >= 0)
      window[i].is_present = true, none = false;
  });
  directory.cancelled().Visit<Block>(LedgerOf<Block>().cancellations, [&](int32_t request) {
    if (const int32_t i = window.Find(request); i >= 0) window[i].is_in_ring = true;
    return false;
  });
  return !Block::All(none);
}

// For one thread. It stops at an id that is in use, whose status depends on what has been evicted.
template <KvBlockLike Block>
JX_DEVICE Demand DemandFrom(const Transfer& t, const Window<Block>& window, int32_t begin,
                            int32_t limit) {
  const int32_t most = Max(t.capacity[kDevice], t.capacity[kHost]);
  Demand demand{0, most};
  JX_NO_UNROLL
  for (int32_t i = begin; i < window.count(); i++) {
    const Entry& entry = window[i];
    const int32_t size = Max(entry.listed, 1);
    if (entry.status != kPending || entry.is_bad || size > most) continue;
    if (entry.is_present || (demand.total && demand.total + size > limit)) break;
    if (!entry.is_in_ring) demand = {demand.total + size, Min(demand.least, size)};
  }
  return demand;
}

// For one thread. Gives the entries from `begin` on their statuses, up to one that must evict.
template <KvBlockLike Block>
JX_DEVICE Admitted Admit(const Transfer& t, const Directory& directory, const Window<Block>& window,
                         int32_t begin, int32_t limit) {
  Ledger& ledger = LedgerOf<Block>();
  const Room before = FreeRoom<Block>(directory), all{t.capacity[kDevice], t.capacity[kHost]};
  Room room = before;
  int32_t i = begin;
  for (; i < window.count(); i++) {
    Entry& entry = window[i];
    if (entry.status != kPending) continue;
    const int32_t size = Max(entry.listed, 1);
    const Status status = entry.is_bad       ? kBadIndex
                          : !all.Holds(size) ? kTooLarge
                          : entry.is_present ? kDuplicate
                          : entry.is_in_ring ? kCancelled
                          : room.Holds(size) ? kOk
                                             : kFull;
    if (status == kFull && t.evicts) break;
    entry.status = status;
    if (status != kOk) {
      ledger.refusals++;
      continue;
    }
    entry.on_host = room.TierFor(size) == kHost;
    room = room + (entry.on_host ? Room{0, -size} : Room{-size, 0});
    ledger.requests++;
    ledger.overflows += entry.on_host;
  }
  return {i,
          {before.device - room.device, before.host - room.host},
          DemandFrom<Block>(t, window, i, limit)};
}

// Gives slots to a run's entries in one tier. A note has an entry and a position. A barrier.
template <KvBlockLike Block>
JX_DEVICE void TakeSlots(const Transfer& t, const Directory& directory, const Window<Block>& window,
                         int32_t begin, const Admitted& run, Tier tier, uint64_t ticket) {
  Tallies& tallies = TalliesOf<Block>();
  if (Block::Thread() == 0) tallies.notes = tallies.slots = 0;
  Block::Sync();
  auto note = [&](int32_t i, int32_t position, int32_t = 0) {
    if (window[i].status != kOk || window[i].on_host != (tier == kHost)) return;
    t.notes[Block::AtomicIncrement(&tallies.notes)] = {i, position};
  };
  window.ForEachPage(begin, run.end, note);
  ForEach<Block>(begin, run.end, [&](int32_t i) {
    if (!window[i].listed) note(i, kSkipped);
  });
  Block::Sync();
  directory.Take<Block>(tier, tallies.notes, tallies.slots, [&](int32_t taken, int32_t) {
    const Note page = t.notes[taken];
    const uint64_t age = ticket + window.first() + page.subject;
    return Slot{window[page.subject].request, page.position, Slot::Stamp(age, State::kReady)};
  });
}

template <KvBlockLike Block>
JX_DEVICE void Reserve(const Transfer& t, const Directory& directory, const Window<Block>& window,
                       uint64_t ticket) {
  Ledger& ledger = LedgerOf<Block>();
  Admitted& run = Block::template Shared<Admitted>();
  const int32_t most = Max(t.capacity[kDevice], t.capacity[kHost]);
  int32_t limit = most;  // Of the slots that one eviction tries to free for several entries.
  bool any_in_use = true;
  JX_NO_UNROLL
  for (int32_t begin = 0; begin < window.count();) {
    // An eviction can change only the marks of ids that are in use. Every way back here is a
    // barrier.
    if (any_in_use) any_in_use = LookUp<Block>(directory, window);
    if (Block::Thread() == 0) run = Admit<Block>(t, directory, window, begin, limit);
    Block::Sync();
    const int32_t end = run.end;
    auto has_got = [&](Status status, int32_t request) {
      const int32_t i = window.Find(request);
      return i >= begin && i < end && window[i].status == status;
    };
    directory.cancelled().Visit<Block>(ledger.cancellations,
                                       [&](int32_t id) { return has_got(kCancelled, id); });
    directory.evicted().Visit<Block>(end > begin ? ledger.evictions : 0,
                                     [&](int32_t id) { return has_got(kOk, id); });
    JX_NO_UNROLL
    for (int tier = kDevice; tier <= kHost; tier++) {
      if (run.slots[tier]) TakeSlots<Block>(t, directory, window, begin, run, Tier(tier), ticket);
    }
    begin = end;
    if (end == window.count()) continue;
    const Demand demand = run.next;
    const bool is_for_several = demand.total > demand.least;
    const bool has_room = MakeRoom<Block>(t, directory, demand);
    limit = has_room ? Min(demand.total + demand.total / 2 + 1, most) : demand.total / 2;
    if (has_room || is_for_several) continue;
    if (Block::Thread() == 0) {
      window[end].status = kFull;
      ledger.refusals++;
    }
    Block::Sync();
    begin++;
  }
}

// Under the lock. Entry i gets the age `ticket + i`. True if any entry is kOk. One thread may know
// that the queue's replica has closed, and so will never receive.
template <KvBlockLike Block>
JX_DEVICE bool ReserveInQueue(const Transfer& t, const LockClient& client, Window<Block>& window,
                              bool has_closed) {
  const Directory& directory = client.directory;
  Ledger& ledger = LedgerOf<Block>();
  const uint64_t ticket = ledger.ages + 1;
  has_closed = !Block::All(!has_closed);
  if (Block::Thread() == 0) ledger.ages += t.entries.count;
  bool any = false;
  JX_NO_UNROLL
  do {
    if (has_closed) window.ForEachEntry([](int32_t, Entry& entry) { entry.is_bad = true; });
    Reserve<Block>(t, directory, window, ticket);
    any |= window.Report();
  } while (window.Advance());
  if (!any) return false;
  if (Block::Thread() == 0) t.tickets[client.queue] = ticket;
  directory.ForEachUsed<Block>([&](int32_t index, const Slot& slot) {
    if (slot.state() != State::kReady || slot.age() < ticket) return;
    directory.slots()[index].stamp = Slot::Stamp(slot.age(), State::kWriting);
    if (slot.position == kSkipped) return;
    const int32_t page = t.pages.entries[(slot.age() - ticket) * t.pages.length + slot.position];
    t.work->pieces()[Block::AtomicIncrement(&TalliesOf<Block>().pieces)] = {
        {page, t.PageOf(client.queue, index)}, {}};
  });
  return true;
}

struct OpenSend {
  template <KvBlockLike Block>
  static JX_DEVICE void Run(const Transfer& t) {
    SideRanks<Block>(t).Open([&](uint32_t queues, Presences sides, Lock<Block>& lock) {
      if (!Block::All(sides[kTarget] == kHere)) return kBroken;
      Status status = kNotReady;
      JX_NO_UNROLL
      for (int32_t queue = 0; queue < t.replicas[kTarget]; queue++) {
        if (!(queues >> queue & 1)) continue;
        const LockClient client = t.ClientOf(queue);
        const bool has_closed = t.replicas[kTarget] > 1 &&
                                Block::Thread() == Block::Threads() - 1 &&
                                t.status_page->HasClosed<Block>(kTarget, queue);
        Window<Block> window(t, queue);  // Before the lock, whose acquire empties the L1 cache.
        auto reserve = [&] {
          if (!ReserveInQueue<Block>(t, client, window, has_closed)) return true;
          status = kOk;
          return false;  // The last kernel shows the counts.
        };
        if (!lock.Run(client, reserve)) return kBroken;
      }
      return status;
    });
  }
};

struct CloseSend {
  template <KvBlockLike Block>
  static JX_DEVICE void Run(const Transfer& t) {
    if (t.work->status != kOk) return;
    SideRanks<Block>(t).Close([&](const Directory& directory, uint64_t ticket) {
      PublishEntries<Block>(t, directory, ticket);
    });
  }
};

}  // namespace jx::kv
