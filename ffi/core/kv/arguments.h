// The arguments of the KV kernels, and how they are read from a call.
#pragma once

#include "core/kv/gates.h"
#include "core/kv/lock.h"
#include "core/op.h"

namespace jx::kv {

inline constexpr int32_t kIdle = -1;

// A call's requests, each of which has a status.
struct Entries {
  const int32_t* requests;
  int32_t* statuses;
  int32_t count;
  bool may_idle;  // A call of one request, with no axis for it, takes -1 as a mistake.

  JX_DEVICE bool IsIdle(int32_t entry) const { return may_idle && requests[entry] == kIdle; }
  // The entry of an element, in an array with `each` for every entry. Dividing is slow on a GPU.
  JX_DEVICE uint32_t Of(uint32_t at, uint32_t each) const { return count == 1 ? 0 : at / each; }
};

template <KvBlockLike Block>
JX_DEVICE void BreakAll(const Entries& entries) {
  ForEach<Block>(0, entries.count, [&](int32_t entry) {
    entries.statuses[entry] = entries.IsIdle(entry) ? kNotReady : kBroken;
  });
}

// What a kernel keeps for itself about a page, a slot or a request. Each use says what is what.
struct alignas(16) Note {
  int32_t subject, position;
  uint64_t value;
};

// What a replica's first rank hands to each other one. The work's pieces follow.
struct Inbox {
  int32_t statuses[kMaxEntries];
  Work work;

  static size_t Bytes(size_t pieces) { return offsetof(Inbox, work) + Work::Bytes(pieces); }
};

// One rank's send, receive or release.
struct Transfer {
  Peers peers;
  Directory::Header* queues[kMaxReplicas];
  int32_t capacity[2];
  StatusPage* status_page;
  End side;
  int32_t replicas[2];
  const int32_t* replica;  // This rank's. Null if its side has one.
  uint64_t timeout_ns;     // Of a wait for the other side. The group's own is a little longer.
  uint64_t other_call;     // The fingerprint to report for a rank with other pages.

  Entries entries;
  const int32_t* to;        // Each entry's queue, or null.
  PageList pages;           // `length` for each entry.
  const int32_t* metadata;  // `metadata_size` for each entry, or null for zeros.
  int32_t metadata_size;
  const Gate* gates;    // Null unless it is a send.
  bool evicts;          // A send makes room.
  bool waits;           // A receive waits for its requests.
  bool cancels;         // A release refuses a send that is yet to come.
  int32_t subpages[2];  // In a page of each side.

  Work* work;
  int32_t max_pieces;
  PageSet set;
  Note* notes;
  uint64_t* tickets;  // By queue: how the last kernel knows the slots that the first took, or 0.

  // One more word follows the tickets, for round_trip.h.
  JX_DEVICE uint64_t& was_contended() const { return tickets[replicas[kTarget]]; }
  JX_DEVICE int32_t Replica() const { return replica ? *replica : 0; }
  JX_DEVICE bool HasBadQueue(int32_t entry) const {
    return to && uint32_t(to[entry]) >= uint32_t(replicas[kTarget]);
  }
  // An entry with a bad one is refused in queue 0.
  JX_DEVICE int32_t QueueOf(int32_t entry) const {
    if (!to) return side == kTarget ? Replica() : 0;
    return HasBadQueue(entry) ? 0 : to[entry];
  }
  JX_DEVICE LockClient ClientOf(int32_t queue) const {
    return {Directory::Of(queues[queue], status_page, queue, capacity, metadata_size),
            status_page,
            queue,
            side == kSource ? Replica() : replicas[kSource],
            replicas[kSource],
            timeout_ns,
            &peers.mailbox->waited_at};
  }
  // A slot as the page of a piece.
  JX_DEVICE int32_t PageOf(int32_t queue, int32_t slot) const {
    if (slot < capacity[kDevice]) return queue << kSlotBits | slot;
    return (replicas[kTarget] + queue) << kSlotBits | (slot - capacity[kDevice]);
  }
};

// The counters of a kernel that opens a call.
struct Tallies {
  int32_t pieces, notes, slots;
};

template <KvBlockLike Block>
JX_DEVICE Tallies& TalliesOf() {
  return Block::template Shared<Tallies>();
}

Entries ReadEntries(const Call& call);
Transfer ReadTransfer(const Call& call, const Caller& caller);
Pairing ReadPairing(const Call& call);

// The address of `offset` in each buffer, by tier, queue and owner.
void FindBuffers(const Call& call, const Caller& caller, size_t offset,
                 std::span<std::byte*> buffers);

}  // namespace jx::kv
