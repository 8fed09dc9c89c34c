// What a call's first kernel tells the later ones. It lives in scratch memory that XLA allocates.
#pragma once

#include "core/portable.h"
#include "core/status.h"

namespace jx::kv {

// The two ends of a copy, and of a link, index every pair in this folder.
enum End { kSource, kTarget };

enum Tier : int32_t { kDevice, kHost };

inline constexpr int kMaxReplicas = 32;   // On each side.
inline constexpr int kMaxOwners = 64;     // Of one tier, over all of the target's replicas.
inline constexpr int kMaxEntries = 4096;  // Requests in a call.
inline constexpr int kSlotBits = 24;

// A subpage is the most tokens that divide both sides' pages, and a piece is one subpage to copy.
// It lies in one page at each end. In a link's buffer, the page is a slot in its low
// `kSlotBits`, and above them the number of its tier and queue.
struct alignas(16) Piece {
  int32_t page[2];
  int32_t subpage[2];
};

// Followed in memory by the pieces.
struct alignas(16) Work {
  Status status;    // Of a link's call: kOk if any of its entries is.
  int32_t count;    // Of pieces: 0 unless the status is kOk.
  uint32_t claims;  // For a copy's warps to share it out. It is 0 between launches.

  static size_t Bytes(size_t pieces) { return sizeof(Work) + pieces * sizeof(Piece); }
  static size_t PiecesIn(size_t nbytes) { return (nbytes - sizeof(Work)) / sizeof(Piece); }

  // For copying: this header, and then the pieces.
  JX_HOST_DEVICE Vector* rows() { return reinterpret_cast<Vector*>(this); }
  JX_HOST_DEVICE Piece* pieces() { return reinterpret_cast<Piece*>(this + 1); }
  JX_HOST_DEVICE const Piece* pieces() const { return reinterpret_cast<const Piece*>(this + 1); }
};

static_assert(sizeof(Work) == sizeof(Vector) && sizeof(Piece) == sizeof(Vector));

}  // namespace jx::kv
