// Where everything lives in a group's memory.
//
// Each rank has a buffer that its peers can write:
//   | Header | Lamport, bank 0 | Lamport, bank 1 | bulk, bank 0 | bulk, bank 1 |
// A launch uses the bank given by the parity of its epoch. Between launches every bit of the
// Lamport regions is set, and the bulk regions hold anything.
#pragma once

#include "core/portable.h"

namespace jx {

inline constexpr int kMaxRanks = 16;

// Epochs start just short of wrapping, so that every run, and every test, crosses the wrap.
inline constexpr uint32_t kFirstEpoch = uint32_t(-64);

// A call's 48-bit fingerprint is a hash of its op, shapes and settings, above this many bits that
// number its call site.
inline constexpr int kSiteBits = 16;

enum class Cause : uint32_t { kNone, kTimeout, kMismatch, kLost };

// The first thing that went wrong in a group. Calls are named by their fingerprints.
struct Failure {
  Cause cause;
  int16_t rank;  // Who noticed.
  int16_t peer;  // Who was awaited, or disagreed.
  uint64_t call;
  uint64_t peer_call;
};

// A fingerprint whose site's number depends on a count of runs too. Equal calls have neighbouring
// numbers, so the step is 2^16 over the golden ratio, whose small multiples are all far from 0.
JX_HOST_DEVICE uint64_t InRun(uint64_t call, uint32_t run) {
  static_assert(kSiteBits == 16);
  return call >> kSiteBits << kSiteBits | uint16_t(uint32_t(call) + run * 0x9e37);
}

// A fingerprint with the low 16 bits of the epoch that it belongs to. Ranks whose epochs differ
// only in the high bits disagree: see cuda/count_run.h.
JX_HOST_DEVICE uint64_t Handshake(uint32_t epoch, uint64_t call) {
  return uint64_t(epoch) << 48 | InRun(call, epoch >> 16);
}
JX_HOST_DEVICE uint64_t CallOf(uint64_t handshake) { return handshake << 16 >> 16; }
JX_HOST_DEVICE bool IsFrom(uint32_t epoch, uint64_t handshake) {
  return handshake >> 48 == (epoch & 0xffff);
}

// Arrays are indexed by the rank that writes the entry. All of it starts as zero.
struct Header {
  uint64_t handshakes[2][kMaxRanks];
  uint64_t stuck[kMaxRanks];  // CPU: the call that a rank has ready while it waits for its turn.
  uint64_t next_site;         // CPU: the call site that rank 0 runs next.
  uint32_t alarm;             // One more than a rank whose entry of `failures` is complete.
  Failure failures[kMaxRanks];
};

// A rank's private state. It is never freed, only handed on, so a CUDA graph that is replayed
// after its group has closed can still read that it has.
struct Control {
  uint32_t state;  // The group's generation while all is well, one more after a failure, else 0.
  // The high half is the epoch. A launch's blocks add shares of 2^32, each after it has read the
  // epoch, so none of them can see the next one.
  uint64_t clock;
};

// A rank's page of host memory. Through it the host and a kernel that waits reach each other
// without a copy, which could queue behind that kernel.
struct Mailbox {
  Failure failure;     // From the kernel.
  uint64_t waited_at;  // From the kernel: it keeps changing during a long wait.
  // From the host: one more than a rank that has died, or than this one if it is interrupted.
  uint32_t stop;
  uint32_t resets;  // How many have run. The failure is stale while another is queued.
};

JX_HOST_DEVICE uint32_t EpochOf(uint64_t clock) { return clock >> 32; }

struct Layout {
  static constexpr size_t kHeaderBytes = 4096;
  static_assert(sizeof(Header) <= kHeaderBytes);

  size_t lamport_bytes;  // Of one bank.
  size_t bulk_bytes;     // Of one bank.

  static Layout Of(size_t nbytes) {
    size_t bulk = nbytes / 8;
    return {(nbytes - kHeaderBytes) / 2 - bulk, bulk};
  }
  JX_HOST_DEVICE size_t slots() const { return lamport_bytes / sizeof(Vector); }
  JX_HOST_DEVICE size_t LamportOffset(uint32_t bank) const {
    return kHeaderBytes + (bank ? lamport_bytes : 0);
  }
  JX_HOST_DEVICE size_t BulkOffset(uint32_t bank) const {
    return kHeaderBytes + 2 * lamport_bytes + bank * bulk_bytes;
  }
};

// All that a kernel knows of its group. It travels by value as a kernel argument.
struct Peers {
  Control* control;
  uint32_t generation;
  int rank;
  int size;
  uint64_t call;  // The fingerprint of this call.
  Layout layout;
  std::byte* own;  // buffers[rank]
  std::byte* buffers[kMaxRanks];
  Mailbox* mailbox;
  uint64_t timeout_ns;

  JX_HOST_DEVICE Header* header() const { return reinterpret_cast<Header*>(own); }
  JX_HOST_DEVICE Header* header(int peer) const { return reinterpret_cast<Header*>(buffers[peer]); }
};

}  // namespace jx
