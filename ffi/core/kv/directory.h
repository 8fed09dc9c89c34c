// The directory of a replica queue, which is a link's slots for one replica of the target, and is
// called a queue in this folder. The directory lies on that replica's first device, starts as zeros
// and holds no pointer, so that any process can map it:
//
//   | Header | a Slot for each page of the device tier, then of the host tier | two Rings |
//
// Only the first rank of each replica touches it, under the lock (docs/internals/kv_protocol.md).
#pragma once

#include "core/kv/arrivals.h"
#include "core/kv/pages.h"

namespace jx::kv {

// kFree -> kWriting -> kReady -> kReading -> kFree. Release and eviction free a kReady slot. A
// cancel turns kWriting into kDropped, which its sender frees.
enum class State : uint64_t { kFree, kWriting, kReady, kReading, kDropped };

// All slots of a request are in one tier and one state.
struct alignas(16) Slot {
  int32_t request;
  int32_t position;  // In the sender's list of pages. kSkipped holds the place of an empty request.
  // The state, and the age, which orders sends. A receive puts its own ticket in the age's place.
  uint64_t stamp;

  static JX_DEVICE uint64_t Stamp(uint64_t age, State state) { return age << 3 | uint64_t(state); }
  JX_DEVICE uint64_t age() const { return stamp >> 3; }
  JX_DEVICE State state() const { return State(stamp & 7); }
};

struct alignas(16) Ledger : Counts {
  uint64_t ages, claims, cancellations;  // Given out so far.
  uint64_t scanned;                      // Slots, which measures the work done under the lock.
};

// The lock's holder works on this copy, since the directory may be a long way off.
template <KvBlockLike Block>
JX_DEVICE Ledger& LedgerOf() {
  return Block::template Shared<Ledger>();
}

// A counter that starts as 0, and is cheaper than a reduction. A barrier.
template <KvBlockLike Block>
JX_DEVICE int32_t& NewTally() {
  int32_t& tally = Block::template Shared<int32_t>();
  if (Block::Thread() == 0) tally = 0;
  Block::Sync();
  return tally;
}

// The last ids that were evicted, or cancelled. An entry is an id plus one, or 0.
struct Ring {
  uint32_t* entries;
  int32_t size;

  // `number` counts from 0.
  JX_DEVICE uint32_t& At(uint64_t number) const { return entries[number % size]; }
  JX_DEVICE void Record(uint64_t number, int32_t request) const { At(number) = request + 1u; }

  // Forgets each id for which `body` is true. `recorded` is how many there have ever been.
  template <KvBlockLike Block, class Body>
  JX_DEVICE void Visit(uint64_t recorded, Body body) const {
    ForEach<Block>(0, int32_t(Min<uint64_t>(recorded, size)), [&](int32_t index) {
      const uint32_t entry = entries[index];
      if (entry && body(int32_t(entry - 1))) entries[index] = 0;
    });
  }
};

struct Directory {
  struct alignas(128) Header {
    uint64_t changes;  // Calls that have finished. A waiting receive watches the count.
    uint32_t wants_lock[kMaxReplicas + 1];  // Each replica of the source, and then the target.
    Ledger ledger;
  };

  Header* header;
  int32_t capacity[2];
  Arrivals arrivals;

  static JX_HOST_DEVICE Directory Of(Header* header, StatusPage* status_page, int32_t queue,
                                     const int32_t* capacity, int32_t metadata_size) {
    return {header,
            {capacity[kDevice], capacity[kHost]},
            Arrivals::Of(status_page, queue, capacity[kDevice] + capacity[kHost], metadata_size)};
  }

  static size_t Bytes(size_t capacity, size_t host_capacity) {
    return sizeof(Header) + (capacity + host_capacity) * sizeof(Slot) +
           2 * capacity * sizeof(uint32_t);
  }

  JX_DEVICE int32_t First(Tier tier) const { return tier == kHost ? capacity[kDevice] : 0; }
  JX_DEVICE Tier TierOf(int32_t slot) const { return slot < capacity[kDevice] ? kDevice : kHost; }
  JX_HOST_DEVICE Slot* slots() const { return reinterpret_cast<Slot*>(header + 1); }
  JX_DEVICE Ring evicted() const {
    return {reinterpret_cast<uint32_t*>(slots() + capacity[kDevice] + capacity[kHost]),
            capacity[kDevice]};
  }
  JX_DEVICE Ring cancelled() const {
    return {evicted().entries + capacity[kDevice], capacity[kDevice]};
  }

  // Gives `body` the index and a copy of each slot. Several loads are in flight at once, since the
  // source reads them from another device.
  template <KvBlockLike Block, class Body>
  JX_DEVICE void ForEachSlot(int32_t begin, int32_t end, Body body) const {
    constexpr int kInFlight = 6;
    const int32_t stride = Block::Threads();
    if (Block::Thread() == stride - 1) LedgerOf<Block>().scanned += end - begin;
    JX_NO_UNROLL
    for (int32_t first = begin + Block::Thread(); first < end; first += kInFlight * stride) {
      Slot batch[kInFlight]{};
      JX_UNROLL
      for (int i = 0; i < kInFlight; i++) {
        if (first + i * stride < end) batch[i] = slots()[first + i * stride];
      }
      JX_UNROLL
      for (int i = 0; i < kInFlight; i++) {
        if (first + i * stride >= end) break;
        body(first + i * stride, batch[i]);
      }
    }
  }

  template <KvBlockLike Block, class Body>
  JX_DEVICE void ForEachUsed(Body body) const {
    ForEachSlot<Block>(0, LedgerOf<Block>().top, [&](int32_t index, const Slot& slot) {
      if (slot.state() != State::kFree) body(index, slot);
    });
  }

  // Puts each slot that is in use into the state `next(index, slot)`. A barrier.
  template <KvBlockLike Block, class Next>
  JX_DEVICE void Sweep(Next next) const {
    struct Swept {
      int32_t freed[2], top;
    };
    Swept& swept = Block::template Shared<Swept>();
    if (Block::Thread() == 0) swept = {};
    Block::Sync();
    int32_t top = 0;
    ForEachUsed<Block>([&](int32_t index, const Slot& slot) {
      const State state = next(index, slot);
      if (state != slot.state()) slots()[index].stamp = Slot::Stamp(slot.age(), state);
      if (state != State::kFree) return void(top = index + 1);
      arrivals.Erase<Block>(index);
      Block::AtomicIncrement(&swept.freed[TierOf(index)]);
    });
    if (top) Block::AtomicMax(&swept.top, top);
    Block::Sync();
    if (Block::Thread() == 0) {
      Ledger& ledger = LedgerOf<Block>();
      ledger.used[kDevice] -= swept.freed[kDevice];
      ledger.used[kHost] -= swept.freed[kHost];
      ledger.top = swept.top;
    }
    Block::Sync();
  }

  // Makes `count` free slots into `make(0, index)`, `make(1, index)` and so on. It takes low slots,
  // which keeps `top`, and so every search, small. `tally` starts as 0. A barrier.
  template <KvBlockLike Block, class Make>
  JX_DEVICE void Take(Tier tier, int32_t count, int32_t& tally, Make make) const {
    Ledger& ledger = LedgerOf<Block>();
    // So many slots are sure to have enough free ones among them.
    const int32_t end = First(tier) + ledger.used[tier] + count;
    ForEachSlot<Block>(First(tier), end, [&](int32_t index, const Slot& slot) {
      if (slot.state() != State::kFree) return;
      const int32_t taken = Block::AtomicIncrement(&tally);
      if (taken < count) slots()[index] = make(taken, index);
    });
    Block::Sync();
    if (Block::Thread() == 0) {
      ledger.top = Max<uint64_t>(ledger.top, end);
      ledger.used[tier] += count;
    }
    Block::Sync();
  }

  // Wakes a receive that waits. The last thread does it, beside what the first does.
  template <KvBlockLike Block>
  JX_DEVICE void Announce() const {
    if (Block::Thread() == Block::Threads() - 1)
      Block::Store(&header->changes, header->changes + 1);
  }

  // Ends the writing of the requests that have one of `count` ages from `first` on, and calls
  // `on_ready(index, slot)` for each slot that becomes ready. A barrier, before those calls too.
  template <KvBlockLike Block, class OnReady>
  JX_DEVICE void Publish(uint64_t first, int32_t count, OnReady on_ready) const {
    int32_t& pages = NewTally<Block>();
    Sweep<Block>([&](int32_t index, const Slot& slot) {
      const bool is_unfinished = slot.state() == State::kWriting || slot.state() == State::kDropped;
      if (!is_unfinished || slot.age() - first >= uint64_t(count)) return slot.state();
      if (slot.position != kSkipped) Block::AtomicIncrement(&pages);
      if (slot.state() == State::kDropped) return State::kFree;
      on_ready(index, slot);
      return State::kReady;
    });
    if (Block::Thread() == 0) LedgerOf<Block>().pages_sent += pages;
    Announce<Block>();
  }

  // `release`, or with `cancels`, `cancel`. Both drop a request that is ready, and lift the id's
  // mark. A cancel also drops one that is being written, and if it drops none, marks the id so that
  // its next send is refused. True if a request was dropped. A barrier.
  template <KvBlockLike Block>
  JX_DEVICE bool Forget(int32_t request, bool cancels) const {
    Ledger& ledger = LedgerOf<Block>();
    auto is_it = [&](int32_t id) { return id == request; };
    evicted().Visit<Block>(ledger.evictions, is_it);
    cancelled().Visit<Block>(ledger.cancellations, is_it);
    bool kept = true;
    Sweep<Block>([&](int32_t, const Slot& slot) {
      State state = slot.state();
      if (slot.request != request) return state;
      if (state == State::kReady) state = State::kFree;
      if (state == State::kWriting && cancels) state = State::kDropped;
      kept &= state == slot.state();
      return state;
    });
    kept = Block::All(kept);
    if (Block::Thread() == 0) {
      if (!kept) ledger.requests--;
      if (kept && cancels) cancelled().Record(ledger.cancellations++, request);
    }
    return !kept;
  }
};

}  // namespace jx::kv
