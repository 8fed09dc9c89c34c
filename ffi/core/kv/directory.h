// What a link knows of its requests. It lies on the first target rank's device, starts as zeros and
// holds no pointer, so that any process can map it:
//
//   | Header | a Slot for each page of the device tier, then of the host tier | evicted ids |
//
// Only the first rank of each side touches it, under the lock (docs/kv_protocol.md).
#pragma once

#include "core/kv/board.h"
#include "core/kv/pages.h"

namespace jx::kv {

// kFree -> kWriting -> kReady -> kReading -> kFree. Release and eviction free a kReady slot.
enum class State : uint64_t { kFree, kWriting, kReady, kReading };

// All slots of a request are in one tier and one state.
struct alignas(16) Slot {
  int32_t request;
  int32_t position;  // In the sender's list of pages. kSkipped holds the place of an empty request.
  uint64_t stamp;    // The age, which orders sends, and the state.

  static JX_DEVICE uint64_t Stamp(uint64_t age, State state) { return age << 2 | uint64_t(state); }
  JX_DEVICE uint64_t age() const { return stamp >> 2; }
  JX_DEVICE State state() const { return State(stamp & 3); }
};

struct Directory {
  struct alignas(128) Header : Counts {
    uint32_t wants_lock[2];
    uint64_t ages;   // Given out so far. Two threads' sends may overlap, so it is not `sends`.
    uint64_t sends;  // That have finished. A waiting receive watches it.
    int32_t top;     // Every slot from here on is free.
  };
  static_assert(sizeof(Header) == 128);

  Header* header;
  int32_t capacity[2];

  static size_t Bytes(size_t capacity, size_t host_capacity) {
    return sizeof(Header) + (capacity + host_capacity) * sizeof(Slot) + capacity * sizeof(uint32_t);
  }

  JX_HOST_DEVICE int32_t First(Tier tier) const { return tier == kHost ? capacity[kDevice] : 0; }
  JX_HOST_DEVICE Tier TierOf(int32_t slot) const {
    return slot < capacity[kDevice] ? kDevice : kHost;
  }
  JX_HOST_DEVICE Slot* slots() const { return reinterpret_cast<Slot*>(header + 1); }

  // A ring of the last capacity[kDevice] evictions. An entry is an id plus one, or 0.
  JX_HOST_DEVICE uint32_t* evicted() const {
    return reinterpret_cast<uint32_t*>(slots() + capacity[kDevice] + capacity[kHost]);
  }

  // `number` counts evictions from 0.
  JX_DEVICE void RecordEviction(uint64_t number, int32_t request) const {
    evicted()[number % capacity[kDevice]] = request + 1u;
  }

  // Gives `body` the index and a copy of each slot. Several loads are in flight at once, since the
  // source reads them from another device.
  template <KvBlockLike Block, class Body>
  JX_DEVICE void ForEachSlot(int32_t begin, int32_t end, Body body) const {
    constexpr int kInFlight = 6;
    const int32_t stride = Block::Threads();
    for (int32_t first = begin + Block::Thread(); first < end; first += kInFlight * stride) {
      Slot batch[kInFlight]{};
      JX_UNROLL
      for (int i = 0; i < kInFlight; i++) {
        if (first + i * stride < end) batch[i] = slots()[first + i * stride];
      }
      JX_UNROLL
      for (int i = 0; i < kInFlight; i++) {
        if (first + i * stride < end) body(first + i * stride, batch[i]);
      }
    }
  }

  template <KvBlockLike Block, class Body>
  JX_DEVICE void ForEachUsed(Body body) const {
    ForEachSlot<Block>(0, header->top, [&](int32_t index, const Slot& slot) {
      if (slot.state() != State::kFree) body(index, slot);
    });
  }

  template <KvBlockLike Block, class Body>
  JX_DEVICE void ForEachEvicted(int32_t request, Body body) const {
    ForEach<Block>(0, Min<uint64_t>(header->evictions, capacity[kDevice]), [&](int32_t index) {
      if (evicted()[index] == uint32_t(request) + 1) body(evicted()[index]);
    });
  }

  template <KvBlockLike Block>
  JX_DEVICE void ForgetEviction(int32_t request) const {
    ForEachEvicted<Block>(request, [](uint32_t& entry) { entry = 0; });
  }

  template <KvBlockLike Block>
  JX_DEVICE void Advance(int32_t request, State from, State to) const {
    ForEachUsed<Block>([&](int32_t index, const Slot& slot) {
      if (slot.request != request || slot.state() != from) return;
      slots()[index].stamp = Slot::Stamp(slot.age(), to);
    });
  }

  // Frees the request if it is in this state. A barrier.
  template <KvBlockLike Block>
  JX_DEVICE void Free(int32_t request, State state) const {
    struct Freed {
      int32_t slots[2];
    } freed{};
    ForEachUsed<Block>([&](int32_t index, const Slot& slot) {
      if (slot.request != request || slot.state() != state) return;
      slots()[index].stamp = 0;
      freed.slots[kDevice] += TierOf(index) == kDevice;
      freed.slots[kHost] += TierOf(index) == kHost;
    });
    freed = Block::Reduce(freed, [](const Freed& a, const Freed& b) {
      return Freed{{a.slots[0] + b.slots[0], a.slots[1] + b.slots[1]}};
    });
    if (Block::Thread() == 0 && freed.slots[kDevice] + freed.slots[kHost] > 0) {
      header->requests--;
      header->used[kDevice] -= freed.slots[kDevice];
      header->used[kHost] -= freed.slots[kHost];
    }
    Block::Sync();
  }
};

}  // namespace jx::kv
