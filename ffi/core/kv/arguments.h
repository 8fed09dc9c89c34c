// The arguments of the KV kernels, and how they are read from a call.
#pragma once

#include "core/kv/directory.h"
#include "core/op.h"

namespace jx::kv {

// One rank's send, receive or release.
struct Transfer {
  Peers peers;
  Directory directory;
  Board* board;
  End side;
  uint64_t timeout_ns;  // Of a wait for the other side. The group's own is a little longer.
  uint64_t other_call;  // The fingerprint to report for a rank with other pages.
  const int32_t* request;
  PageList pages;
  int32_t* status;

  Work* work;
  int32_t max_pieces;
  bool evicts;       // A send makes room.
  bool waits;        // A receive waits for its request.
  int32_t parts[2];  // In a page of each side.
  PageSet set;
  int32_t* found;  // Room for the slots that a receive reads.
};

Transfer ReadTransfer(const Call& call, const Caller& caller);
Pairing ReadPairing(const Call& call);

// The address of `offset` in each holder's buffer, by tier.
void FindBuffers(const Call& call, const Caller& caller, size_t offset,
                 std::byte* (&buffers)[2][kMaxRanks]);

}  // namespace jx::kv
