// `merge_fragments`: copies rows into a history in place, or writes nothing if an index is bad.
// Each block checks all the indices for itself, so the one launch needs no barrier across blocks.
#pragma once

#include "core/call.h"
#include "core/logits/block.h"
#include "core/logits/signature.h"
#include "core/status.h"

namespace jx::logits {

inline constexpr int kMostParts = 256;
inline constexpr int kPieceUnits = 256;  // What a warp copies at a time.

struct Fragments {
  const std::byte* parts[kMostParts];  // One array of all steps, or an array a step.
  std::byte* history;
  const int *slots, *offsets, *counts;  // `counts` may be null.
  const int* by_row;  // The requests, sorted by slot and then by offset. Null if they are few.
  int* status;
  int history_slots, history_beams, history_steps;
  int steps, requests, beams;
  int counts_per_request;  // 1 or `beams`.
  bool stacked;
  size_t row_bytes;
  uintptr_t alignment;

  static Fragments Of(const Call& call) {
    const Buffer history = call[out::history], counts = call.Find(in::counts);
    const std::span<const Buffer> parts = call.List(in::fragments);
    const auto dims = parts[0].dims;
    if (parts.size() > kMostParts) throw std::invalid_argument("too many arrays of fragments");
    if (history.itemsize < 2) throw std::invalid_argument("history must have 16 bits or more");
    Fragments f{};
    f.history = history.data;
    f.slots = call[in::slots].as<int>();
    f.offsets = call[in::offsets].as<int>();
    f.counts = counts.as<int>();
    f.by_row = call.Find(in::by_row).as<int>();
    f.status = call[out::status].as<int>();
    f.history_slots = history.dims[0];
    f.history_beams = history.dims[1];
    f.history_steps = history.dims[2];
    f.stacked = dims.size() == 4;
    f.steps = f.stacked ? dims[0] : parts.size();
    f.requests = dims.end()[-3];
    f.beams = dims.end()[-2];
    f.counts_per_request = counts.dims.size() == 2 ? f.beams : 1;
    f.row_bytes = dims.back() * history.itemsize;
    f.alignment = f.row_bytes | reinterpret_cast<uintptr_t>(history.data);
    for (size_t i = 0; i < parts.size(); i++) {
      f.parts[i] = parts[i].data;
      f.alignment |= reinterpret_cast<uintptr_t>(parts[i].data);
    }
    return f;
  }

  JX_HOST_DEVICE int Count(int request, int beam) const {
    return counts ? counts[request * counts_per_request + Min(beam, counts_per_request - 1)]
                  : steps;
  }
  JX_HOST_DEVICE size_t Pieces(size_t unit_bytes) const {
    return size_t(steps) * requests * beams * CeilDiv(row_bytes / unit_bytes, kPieceUnits);
  }
};

// This thread's share of the check that no two requests write the same row, for a few requests.
template <LogitsBlockLike Block>
JX_DEVICE bool PairsAreApart(const Fragments& f) {
  const int warps = Block::Threads() / Block::kLanes;
  bool apart = true;
  JX_NO_UNROLL
  for (int a = Block::Thread() / Block::kLanes; a < f.requests; a += warps) {
    JX_NO_UNROLL
    for (int b = Block::Lane(); b < a; b += Block::kLanes) {
      if (f.slots[a] != f.slots[b] || f.slots[a] == -1) continue;
      const int64_t from_a = f.offsets[a], from_b = f.offsets[b];
      JX_NO_UNROLL
      for (int beam = 0; beam < f.counts_per_request; beam++) {
        apart &= Max(from_a, from_b) >= Min(from_a + f.Count(a, beam), from_b + f.Count(b, beam));
      }
    }
  }
  return apart;
}

// The same in linear time. In the order `by_row`, a request can only run into the next request that
// writes to the same beam.
template <LogitsBlockLike Block>
JX_DEVICE bool NeighboursAreApart(const Fragments& f) {
  bool apart = true;
  JX_NO_UNROLL
  for (int i = Block::Thread(); i < f.requests; i += Block::Threads()) {
    const int a = f.by_row[i];
    JX_NO_UNROLL
    for (int beam = 0; beam < f.counts_per_request; beam++) {
      if (f.slots[a] == -1 || f.Count(a, beam) <= 0) continue;
      int next = i + 1;
      JX_NO_UNROLL
      while (next < f.requests && f.Count(f.by_row[next], beam) <= 0) next++;
      if (next == f.requests) continue;
      const int b = f.by_row[next];
      apart &= f.slots[b] != f.slots[a] || f.offsets[b] >= int64_t(f.offsets[a]) + f.Count(a, beam);
    }
  }
  return apart;
}

// Whether every index is in range, and no two requests write the same row.
template <LogitsBlockLike Block>
JX_DEVICE bool IndicesAreGood(const Fragments& f) {
  bool good = true;
  JX_NO_UNROLL
  for (int request = Block::Thread(); request < f.requests; request += Block::Threads()) {
    const int slot = f.slots[request], offset = f.offsets[request];
    JX_NO_UNROLL
    for (int beam = 0; beam < f.counts_per_request; beam++) {
      const int count = f.Count(request, beam);
      good &= slot == -1 || (slot >= 0 && slot < f.history_slots && count >= 0 &&
                             count <= f.steps && offset >= 0 && offset <= f.history_steps - count);
    }
  }
  good &= f.by_row ? NeighboursAreApart<Block>(f) : PairsAreApart<Block>(f);
  return Block::All(good);
}

template <LogitsBlockLike Block, class Unit>
JX_DEVICE void MergeFragments(const Fragments& f) {
  const bool good = IndicesAreGood<Block>(f);
  if (Block::Index() == 0 && Block::Thread() == 0) *f.status = good ? kOk : kBadIndex;
  if (!good) return;

  constexpr int kEach = kPieceUnits / Block::kLanes;
  const size_t width = f.row_bytes / sizeof(Unit), pieces = f.Pieces(sizeof(Unit));
  const uint32_t pieces_per_row = CeilDiv(width, kPieceUnits), step_rows = f.requests * f.beams;
  const int warps = Block::Threads() / Block::kLanes;
  JX_NO_UNROLL
  for (size_t piece = Block::Index() + Block::Thread() / Block::kLanes * Block::Count();
       piece < pieces; piece += warps * Block::Count()) {
    const size_t row = piece / pieces_per_row;
    const uint32_t step = row / step_rows, step_row = row % step_rows;
    const int request = step_row / f.beams, beam = step_row % f.beams;
    const int slot = f.slots[request], offset = f.offsets[request];
    if (slot == -1 || int(step) >= f.Count(request, beam)) continue;

    const size_t start = piece % pieces_per_row * kPieceUnits + Block::Lane();
    const size_t target = (size_t(slot) * f.history_beams + beam) * f.history_steps + offset + step;
    const Unit* from = reinterpret_cast<const Unit*>(f.parts[f.stacked ? 0 : step]) +
                       (f.stacked ? row : step_row) * width + start;
    Unit* to = reinterpret_cast<Unit*>(f.history) + target * width + start;
    const int left = Min<int64_t>(kPieceUnits, width - start);
    Unit units[kEach];
    JX_UNROLL
    for (int i = 0; i < kEach; i++) {
      if (i * Block::kLanes < left) units[i] = from[i * Block::kLanes];
    }
    JX_UNROLL
    for (int i = 0; i < kEach; i++) {
      if (i * Block::kLanes < left) to[i * Block::kLanes] = units[i];
    }
  }
}

}  // namespace jx::logits
