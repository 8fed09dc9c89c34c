// One launch's communication with the other ranks of its group.
//
// 1. Every thread makes an `Exchange`, which reads the epoch. Block 0 sends each peer a handshake,
//    which holds the call's fingerprint.
// 2. The kernel sends to its peers' buffers and receives from its own. It uses a slot at most once,
//    and receives everything that was sent to it.
// 3. Every block calls `AwaitHandshake` before it writes a result.
//
// By 3, a rank that finishes epoch e + 1 knows that all have finished epoch e, so two banks are
// enough. A failed rank stops sending, so it cannot overwrite what a late peer has yet to read.
// docs/internals/protocols.md has the memory-ordering argument.
//
// A grid that waits must be resident all at once.
#pragma once

#include "core/watchdog.h"

namespace jx {

// The word that marks an empty slot. It is NaN in all three float types, and -1 as an id.
inline constexpr uint32_t kSentinel = ~0u;

JX_HOST_DEVICE Vector SentinelVector() { return {kSentinel, kSentinel, kSentinel, kSentinel}; }

// A vector may arrive in parts, so every word is tested.
JX_HOST_DEVICE uint32_t HighestWord(const Vector& v) {
  return Max(Max(Max(v.words[0], v.words[1]), v.words[2]), v.words[3]);
}

// Makes floats fit to send, by turning the sentinel into a neighbouring NaN.
JX_HOST_DEVICE Vector Sanitize(Vector v) {
  JX_UNROLL
  for (uint32_t& word : v.words) word = Min(word, kSentinel - 1);
  return v;
}

template <BlockLike Block>
class Exchange {
 public:
  // On CUDA, `peers` must be a __grid_constant__ argument.
  JX_DEVICE explicit Exchange(const Peers& peers)
      : peers_(peers),
        epoch_(EpochOf(Block::LoadSinceLaunch(&peers.control->clock))),
        status_(Block::LoadSinceLaunch(&peers.control->state) == peers.generation ? kWell
                                                                                  : kFailed) {
    if (Block::Index() != 0) return;
    ForEachPeer<false>([&](int peer) {
      uint64_t* entry = &peers.header(peer)->handshakes[epoch_ % 2][peers.rank];
      if (ok()) Block::Store(entry, Handshake(epoch_, peers.call));
    });
  }

  Exchange(const Exchange&) = delete;
  JX_DEVICE ~Exchange() {
    if (status_ >= 0) Report<Block>(peers_, epoch_, status_);
  }

  JX_DEVICE int rank() const { return peers_.rank; }
  JX_DEVICE int size() const { return peers_.size; }

  // Whether all has gone well as far as this thread knows. If not, the group's buffers may have
  // been freed: sends do nothing, waits return at once, and `Bulk` must not be touched. Threads
  // of a block may differ until `AwaitHandshake`, so never skip a barrier on this.
  JX_DEVICE bool ok() const { return status_ == kWell; }

  // Spins on `ready`, which reads local memory, until it is true or the group fails.
  // With `Block::kWaitsWhole`, lanes leave a short wait together, and all should enter it.
  // `grace_ns` is added to the timeout.
  template <class Ready>
  JX_DEVICE bool Wait(int awaited, Ready ready, uint64_t grace_ns = 0) {
    if (!ok()) return false;
    uint64_t since = 0;
    JX_NO_UNROLL
    for (uint32_t spins = 1;; spins++) {
      const bool done = ready();
      if (Block::AllHere(done)) return true;
      if (Block::Spin(spins)) [[likely]]
        continue;
      if (done) return true;
      if (!since) since = Block::Now() + grace_ns;
      if (!ShouldGiveUp<Block>(peers_, epoch_, spins / Block::kSpins, since)) continue;
      status_ = GiveUp<Block>(peers_) ? awaited : kFailed;
      return false;
    }
  }

  // Lamport: the data is its own flag, so no word of `value` may be `kSentinel`.
  JX_DEVICE void Send(int peer, size_t slot, const Vector& value) {
    Block::StoreIf(ok(), At(peers_.buffers[peer], slot), value);
  }

  // The same for one of the 32-bit words of the slots, where each of a warp's lanes has one.
  JX_DEVICE void SendWord(int peer, uint32_t word, uint32_t value) {
    if (ok()) Block::Store(reinterpret_cast<uint32_t*>(At(peers_.buffers[peer], 0)) + word, value);
  }

  // Waits for a slot and empties it. After a failure it gives `SentinelVector()`.
  JX_DEVICE Vector Receive(size_t slot, int sender) {
    Vector values[1] = {};
    return ReceiveAll(values, sender, slot, 0, [](int) { return true; }) ? values[0]
                                                                         : SentinelVector();
  }

  // Of this rank's own slot, which may be touched while `ok()`.
  JX_DEVICE Vector* AddressOf(size_t slot) const { return At(peers_.own, slot); }

  // Receives `slot + i * stride` into `values[i]` wherever `wanted(i)`, with all the loads in
  // flight at once. The other values must be sanitized. After a failure it is false, and the wanted
  // ones may hold anything.
  template <int N, class Wanted>
  JX_DEVICE bool ReceiveAll(Vector (&values)[N], int sender, size_t slot, int stride,
                            Wanted wanted) {
    Vector* first = Block::Opaque(At(peers_.own, slot));
    const bool taken = Wait(sender, [&] {
      uint32_t highest = 0;
      JX_UNROLL
      for (int i = 0; i < N; i++) Block::LoadIf(wanted(i), first + i * stride, values[i]);
      JX_UNROLL
      for (int i = 0; i < N; i++) highest = Max(highest, HighestWord(values[i]));
      return highest != kSentinel;
    });
    if (!taken) return false;
    JX_UNROLL
    for (int i = 0; i < N; i++) Block::StoreIf(wanted(i), first + i * stride, SentinelVector());
    return true;
  }

  // Bulk: plain bytes. The writers store, the block synchronises, and one thread signals. One
  // thread awaits, the block synchronises, and the readers load. A flag takes a Lamport slot.
  JX_DEVICE std::byte* Bulk(int peer) const {
    return peers_.buffers[peer] + peers_.layout.BulkOffset(epoch_ % 2);
  }

  JX_DEVICE void Signal(int peer, size_t slot) {
    if (ok()) Block::StoreRelease(At(peers_.buffers[peer], slot)->words, 0u);
  }

  JX_DEVICE bool Await(size_t slot, int sender) {
    uint32_t* flag = At(peers_.own, slot)->words;
    if (!Wait(sender, [&] { return Block::LoadAcquire(flag) == 0; })) return false;
    Block::Store(flag, +kSentinel);
    return true;
  }

  // A block barrier that returns whether every peer is in this same call and no thread of the
  // block has failed. It may be repeated, and is then only a vote.
  JX_DEVICE bool AwaitHandshake() {
    const bool first = !agreed_;
    agreed_ = true;
    if (first) {
      ForEachPeer<Block::kWaitsWhole>([&](int peer) {
        const uint64_t* entry = &peers_.header()->handshakes[epoch_ % 2][peer];
        // What a failed peer left here may be meant for a call that this rank skipped.
        Wait(peer, [&] {
          const uint32_t alarm = Block::Load(&peers_.header()->alarm);
          return (Block::Load(entry) == Handshake(epoch_, peers_.call)) & !alarm;
        });
      });
    }
    if (!Block::All(ok())) {
      status_ = Max(status_, +kFailed);
      return false;
    }
    if (first && Block::Thread() == Block::Threads() - 1) {
      const uint64_t share = Block::Index() ? 1 : (1ull << 32) - (Block::Count() - 1);
      Block::AddRelaxed(&peers_.control->clock, share);
    }
    return true;
  }

 private:
  JX_DEVICE Vector* At(std::byte* buffer, size_t slot) const {
    const size_t offset = peers_.layout.LamportOffset(epoch_ % 2) + slot * sizeof(Vector);
    return reinterpret_cast<Vector*>(buffer + offset);
  }

  // On the block's last threads, so that a kernel can give handshakes a warp with nothing else to
  // do. With `kWholeWarp`, the other lanes of that warp repeat a peer.
  template <bool kWholeWarp, class Body>
  JX_DEVICE void ForEachPeer(Body body) {
    if constexpr (Block::kLanes >= kMaxRanks) {
      const int peer = Block::Threads() - 1 - Block::Thread();
      const bool has_own = peer < peers_.size && peer != peers_.rank;
      if (kWholeWarp ? peer < Block::kLanes && peers_.size > 1 : has_own) {
        body(has_own ? peer : peers_.rank == 0);
      }
    } else {
      for (int peer = 0; peer < peers_.size; peer++) {
        if (peer != peers_.rank) body(peer);
      }
    }
  }

  static constexpr int kWell = -2, kFailed = -1;

  const Peers& peers_;
  const uint32_t epoch_;
  int status_;  // Or whom it awaited, in the one thread of a rank that reports the failure.
  bool agreed_ = false;
};

}  // namespace jx
