// Making room for a send by evicting the oldest requests that are ready.
//
// This runs under the lock, so the number of scans does not follow the number of requests that go:
// two for one request, and three for several whose ages are close. Otherwise it takes one more for
// each nine bits of the range of ages.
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

// The slots that a run of entries needs in all, and the fewest that one of them needs.
struct Demand {
  int32_t total, least;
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
  constexpr int kBits = 9, kDigits = 1 << kBits;
  struct Histogram {
    Room of[kDigits];
  };
  Room* bins = Block::template Shared<Histogram>().of;
  int coarsest = 0;
  while ((LedgerOf<Block>().ages - first) >> coarsest >= kDigits) coarsest += kBits;
  bool is_guess = coarsest > 0;  // That the age is one of the first few.
  JX_NO_UNROLL
  for (int shift = 0;;) {
    Block::Sync();
    ForEach<Block>(0, kDigits, [&](int32_t digit) { bins[digit] = {}; });
    Block::Sync();
    directory.ForEachUsed<Block>([&](int32_t index, const Slot& slot) {
      const uint64_t digit = (slot.age() - first) >> shift;
      if (slot.state() != State::kReady || slot.age() < first || digit >= kDigits) return;
      Block::AtomicIncrement(directory.TierOf(index) == kHost ? &bins[digit].host
                                                              : &bins[digit].device);
    });
    Block::Sync();
    Room short_of = room;
    int digit = 0;
    JX_NO_UNROLL
    while (digit < kDigits && !(short_of + bins[digit]).Holds(size))
      short_of = short_of + bins[digit++];
    if (digit == kDigits && !is_guess) return 0;
    is_guess = false;
    if (digit == kDigits) {
      shift = coarsest;
      continue;
    }
    first += uint64_t(digit) << shift;
    room = shift ? short_of : short_of + bins[digit];
    if (!shift) return first;
    shift -= kBits;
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
// they are no more than a window's pages, and fit in its set and its notes. A barrier.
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

// Makes room for a demand in one tier, or changes nothing and gives false. Requests are passed over
// from the oldest on until a tier would have room, and only those in that tier are evicted. For
// several entries that is what each would do in turn, unless one might have gone to the other
// tier: then it gives false too. A barrier.
template <KvBlockLike Block>
JX_DEVICE bool MakeRoom(const Transfer& t, const Directory& directory, Demand demand) {
  Room room = FreeRoom<Block>(directory);
  const Candidate oldest = Oldest<Block>(directory);
  if (!oldest.slots.Holds(1)) return false;
  uint64_t last = oldest.age;
  if ((room + oldest.slots).Holds(demand.total)) {
    room = room + oldest.slots;
  } else {
    last = LastAgeToEvict<Block>(directory, oldest.age, demand.total, room);
  }
  if (!last || Min(room.device, room.host) >= demand.least) return false;
  if (last == oldest.age) {
    Evict<Block>(directory, oldest.request);
  } else {
    EvictUpTo<Block>(t, directory, room.TierFor(demand.total), last);
  }
  return true;
}

}  // namespace jx::kv
