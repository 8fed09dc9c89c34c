// Making room for a send by evicting the oldest requests that are ready.
//
// This runs under the lock, so the number of scans does not follow the number of requests that go:
// two for one request, and one more for each three bits of the range of ages for several.
#pragma once

#include "core/kv/arguments.h"

namespace jx::kv {

// A count of slots in each tier.
struct Room {
  int32_t device, host;

  JX_DEVICE Room operator+(const Room& other) const {
    return {device + other.device, host + other.host};
  }
  JX_DEVICE bool Holds(int32_t size) const { return Max(device, host) >= size; }
  JX_DEVICE Tier TierFor(int32_t size) const { return device >= size ? kDevice : kHost; }
  static JX_DEVICE Room OneIn(Tier tier) { return {tier == kDevice, tier == kHost}; }
};

// A request that is ready, and so may be evicted.
struct Candidate {
  uint64_t age;
  int32_t request;
  Room slots;
};

// It has no slots if there is none.
template <KvBlockLike Block>
JX_DEVICE Candidate Oldest(const Directory& directory) {
  auto older = [](Candidate a, const Candidate& b) {
    if (a.age == b.age) a.slots = a.slots + b.slots;
    return b.age < a.age ? b : a;
  };
  Candidate oldest{UINT64_MAX};
  directory.ForEachUsed<Block>([&](int32_t index, const Slot& slot) {
    if (slot.state() != State::kReady) return;
    oldest = older(oldest, {slot.age(), slot.request, Room::OneIn(directory.TierOf(index))});
  });
  return Block::Reduce(oldest, older);
}

// The request must be ready. A barrier.
template <KvBlockLike Block>
JX_DEVICE void Evict(const Directory& directory, int32_t request) {
  if (Block::Thread() == 0) {
    Ledger& ledger = LedgerOf<Block>();
    directory.evicted().Record(ledger.evictions++, request);
    ledger.requests--;
  }
  directory.Sweep<Block>([&](int32_t, const Slot& slot) {
    return slot.request == request ? State::kFree : slot.state();
  });
}

// A radix search for the least age such that a tier would hold `size` without the ready requests
// from age `first` up to it. `room` grows by their slots. It gives 0 if there is no such age.
template <KvBlockLike Block>
JX_DEVICE uint64_t LastAgeToEvict(const Directory& directory, uint64_t first, int32_t size,
                                  Room& room) {
  constexpr int kBits = 3, kDigits = 1 << kBits;
  struct Bins {
    Room of[kDigits];
  };
  int shift = 0;
  while ((LedgerOf<Block>().ages - first) >> shift >= kDigits) shift += kBits;
  JX_NO_UNROLL
  for (;; shift -= kBits) {
    Bins bins{};
    directory.ForEachUsed<Block>([&](int32_t index, const Slot& slot) {
      if (slot.state() != State::kReady || slot.age() < first) return;
      const int digit = Min<uint64_t>((slot.age() - first) >> shift, kDigits);
      const Room one = Room::OneIn(directory.TierOf(index));
      JX_UNROLL  // A computed index would take the bins out of registers.
          for (int i = 0; i < kDigits; i++) bins.of[i] = bins.of[i] + (i == digit ? one : Room{});
    });
    bins = Block::Reduce(bins, [](Bins a, const Bins& b) {
      JX_UNROLL
      for (int i = 0; i < kDigits; i++) a.of[i] = a.of[i] + b.of[i];
      return a;
    });
    Room enough{};
    JX_UNROLL
    for (int i = 0; i < kDigits; i++) {
      if (enough.Holds(size)) continue;
      enough = room + bins.of[i];
      if (enough.Holds(size)) continue;
      room = enough;
      first += uint64_t(1) << shift;
    }
    if (!enough.Holds(size)) return 0;
    if (shift > 0) continue;
    room = enough;
    return first;
  }
}

// Sorts notes of victims. A bitonic network in which every comparison ascends, so that it takes any
// count. A barrier.
template <KvBlockLike Block>
JX_DEVICE void SortByAge(Note* victims, uint32_t count) {
  for (uint32_t sorted = 1; sorted < count; sorted *= 2) {
    for (uint32_t gap = sorted; gap > 0; gap /= 2) {
      ForEach<Block>(0, count, [&](uint32_t low) {
        const uint32_t high = low ^ (gap == sorted ? 2 * gap - 1 : gap);
        if (high < low || high >= count) return;
        const Note a = victims[low], b = victims[high];
        if (a.value < b.value) return;
        victims[low] = b;
        victims[high] = a;
      });
      Block::Sync();
    }
  }
}

// Evicts the ready requests of `tier` up to age `last`. Each was needed for at least one slot, so
// they are no more than the send's pages, and fit in its set and its notes. A barrier.
template <KvBlockLike Block>
JX_DEVICE void EvictUpTo(const Transfer& t, const Directory& directory, Tier tier, uint64_t last) {
  Ledger& ledger = LedgerOf<Block>();
  int32_t& victims = TalliesOf<Block>().notes;
  const uint64_t evictions = ledger.evictions;
  if (Block::Thread() == 0) victims = 0;
  t.set.Clear<Block>();
  directory.Sweep<Block>([&](int32_t index, const Slot& slot) {
    const bool goes =
        slot.state() == State::kReady && slot.age() <= last && directory.TierOf(index) == tier;
    if (goes && t.set.Insert<Block>(slot.request)) {
      t.notes[Block::AtomicIncrement(&victims)] = {slot.request, 0, slot.age()};
    }
    return goes ? State::kFree : slot.state();
  });
  const int32_t count = victims, remembered = Min(count, directory.capacity[kDevice]);
  SortByAge<Block>(t.notes, count);
  ForEach<Block>(count - remembered, count,
                 [&](int32_t i) { directory.evicted().Record(evictions + i, t.notes[i].subject); });
  if (Block::Thread() == 0) {
    ledger.evictions += count;
    ledger.requests -= count;
  }
  Block::Sync();
}

template <KvBlockLike Block>
JX_DEVICE Room FreeRoom(const Directory& directory) {
  const Ledger& ledger = LedgerOf<Block>();
  return {int32_t(directory.capacity[kDevice] - ledger.used[kDevice]),
          int32_t(directory.capacity[kHost] - ledger.used[kHost])};
}

// Frees `size` slots in one tier, which has fewer, or changes nothing and gives false. Requests are
// passed over from the oldest on until a tier would have room, and only those in that tier are
// evicted. A barrier.
template <KvBlockLike Block>
JX_DEVICE bool MakeRoom(const Transfer& t, const Directory& directory, int32_t size) {
  Room room = FreeRoom<Block>(directory);
  const Candidate oldest = Oldest<Block>(directory);
  if (!oldest.slots.Holds(1)) return false;
  if ((room + oldest.slots).Holds(size)) {
    Evict<Block>(directory, oldest.request);
    return true;
  }
  const uint64_t last = LastAgeToEvict<Block>(directory, oldest.age, size, room);
  if (last) EvictUpTo<Block>(t, directory, room.TierFor(size), last);
  return last != 0;
}

}  // namespace jx::kv
