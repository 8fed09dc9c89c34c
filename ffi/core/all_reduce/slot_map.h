// Which slots a vector travels through. It depends on the call alone, not on any rank's grid.
//
// A launch's rows are padded to chunks of 32 vectors, and the chunks numbered in order.
//   One-shot: every rank sends every vector to every peer, and all add up.
//   Two-shot: chunk c belongs to rank c % W, which is sent the partial sums and sends back the sum.
// Chunks rather than rows are dealt out, so that even one row loads all links evenly.
//   Scatter:  as one-shot, but a rank sends to each peer that peer's own rows. What is normalised
//             comes back as the rows after the launch's last.
#pragma once

#include "core/layout.h"

namespace jx::all_reduce {

inline constexpr int kChunk = 32;

// A receiver has room for every rank's partial sum of a chunk, in rank order. The room for its own
// stays unused, which keeps the addresses simple, except between two ranks, who need room for only
// one.
JX_HOST_DEVICE int PartsPerChunk(int size) { return size == 2 ? 1 : size; }

struct SlotMap {
  bool two_shot;
  uint32_t row_slots;   // A row's vectors, padded.
  uint32_t sums;        // Two-shot: where the sums start.
  uint32_t reciprocal;  // 2^32 / W, rounded up.

  static SlotMap Of(int size, bool two_shot, int rows, int vectors) {
    const uint32_t row_slots = RoundUp(vectors, kChunk);
    return {two_shot, row_slots, RoundUp(rows * row_slots, size * kChunk),
            uint32_t(CeilDiv(1ull << 32, size))};
  }

  static int64_t MostRows(const Peers& peers, bool two_shot, int vectors) {
    const int64_t slots = Min<size_t>(peers.layout.slots(), 1u << 27) - kSpareSlots;
    return slots / SlotsPerRow(peers.size, two_shot, vectors);
  }

  // The least of the Lamport region with which `MostRows` is `rows`.
  static int64_t BytesForRows(int size, bool two_shot, int64_t rows, int64_t row_bytes) {
    const int64_t vectors = CeilDiv(row_bytes, sizeof(Vector));
    return (rows * SlotsPerRow(size, two_shot, vectors) + kSpareSlots) * sizeof(Vector);
  }

 private:
  // Two-shot needs twice the message, and less than a chunk a rank for rounding.
  static constexpr int kSpareSlots = kMaxRanks * kChunk;
  static int64_t SlotsPerRow(int size, bool two_shot, int64_t vectors) {
    return (two_shot ? 2 : PartsPerChunk(size)) * RoundUp(vectors, kChunk);
  }
};

struct Place {
  uint32_t parts;  // The vector's slot in rank 0's part.
  uint32_t sum;    // Two-shot: the slot of its sum,
  int owner;       // and who adds it up.
};

}  // namespace jx::all_reduce
