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
  while ((directory.header->ages - first) >> shift >= kDigits) shift += kBits;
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

// An evicted request, which borrows the place of a piece.
struct alignas(16) Victim {
  uint64_t age;
  int64_t request;
};

// A bitonic network in which every comparison ascends, so that it takes any count. A barrier.
template <KvBlockLike Block>
JX_DEVICE void SortByAge(Piece* victims, uint32_t count) {
  for (uint32_t sorted = 1; sorted < count; sorted *= 2) {
    for (uint32_t gap = sorted; gap > 0; gap /= 2) {
      ForEach<Block>(0, count, [&](uint32_t low) {
        const uint32_t high = low ^ (gap == sorted ? 2 * gap - 1 : gap);
        if (high < low || high >= count) return;
        const Piece a = victims[low], b = victims[high];
        if (BitCast<Victim>(a).age < BitCast<Victim>(b).age) return;
        victims[low] = b;
        victims[high] = a;
      });
      Block::Sync();
    }
  }
}

// Evicts the ready requests of `tier` up to age `last`. Each was needed for at least one slot, so
// they are no more than the send's pages, and fit in its set and its list of pieces. A barrier.
template <KvBlockLike Block>
JX_DEVICE void EvictUpTo(const Transfer& t, Tier tier, uint64_t last) {
  const Directory& directory = t.directory;
  Directory::Header& header = *directory.header;
  Piece* victims = t.work->pieces();
  const uint64_t evictions = header.evictions;
  t.set.Clear<Block>();
  int32_t slots = 0;
  directory.ForEachUsed<Block>([&](int32_t index, const Slot& slot) {
    if (slot.state() != State::kReady || slot.age() > last) return;
    if (directory.TierOf(index) != tier) return;
    directory.slots()[index].stamp = 0;
    slots++;
    if (!t.set.Insert<Block>(slot.request)) return;
    victims[Block::AtomicIncrement(&t.work->tally)] =
        BitCast<Piece>(Victim{slot.age(), slot.request});
  });
  slots = Sum<Block>(slots);
  const int32_t count = t.work->tally, remembered = Min(count, directory.capacity[kDevice]);
  SortByAge<Block>(victims, count);
  ForEach<Block>(count - remembered, count, [&](int32_t i) {
    directory.RecordEviction(evictions + i, BitCast<Victim>(victims[i]).request);
  });
  Block::Sync();
  if (Block::Thread() == 0) {
    t.work->tally = 0;
    header.evictions += count;
    header.requests -= count;
    header.used[tier] -= slots;
  }
  Block::Sync();
}

// Frees `size` slots in one tier, or changes nothing and gives false. Requests are passed over from
// the oldest on until a tier would have room, and only those in that tier are evicted.
template <KvBlockLike Block>
JX_DEVICE bool MakeRoom(const Transfer& t, int32_t size, Tier& tier) {
  const Directory& directory = t.directory;
  Directory::Header& header = *directory.header;
  Room room{int32_t(directory.capacity[kDevice] - header.used[kDevice]),
            int32_t(directory.capacity[kHost] - header.used[kHost])};
  if (!room.Holds(size)) {
    if (!t.evicts) return false;
    const Candidate oldest = Oldest<Block>(directory);
    if (!oldest.slots.Holds(1)) return false;
    if ((room + oldest.slots).Holds(size)) {
      room = room + oldest.slots;
      if (Block::Thread() == 0) directory.RecordEviction(header.evictions++, oldest.request);
      directory.Free<Block>(oldest.request, State::kReady);
    } else {
      const uint64_t last = LastAgeToEvict<Block>(directory, oldest.age, size, room);
      if (!last) return false;
      EvictUpTo<Block>(t, room.TierFor(size), last);
    }
  }
  tier = room.TierFor(size);
  return true;
}

}  // namespace jx::kv
