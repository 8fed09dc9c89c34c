// A strided copy between a cache and a link's buffer, or inside a cache
// (jax_ext/_kv/copy_descriptors.py).
//
// It is a nest of loops: over a page's axes, then routes, then leaves, then pieces. All but the
// last are flattened into one index, so that any thread can find any step without help. A step is a
// batch of accesses, spread evenly over one of the loops, whose loads are in flight together.
// Where the innermost axis changes, the batch is a square that is transposed in registers.
#pragma once

#include "core/kv/work.h"
#include "core/layout.h"

namespace jx::kv {

// A CopyDescriptor is a kernel argument, and these keep it under 4 KiB. More take several launches.
inline constexpr int kMaxLoops = 8, kMaxLeaves = 256, kMaxRoutes = 48;
inline constexpr int kBatch = 8;

// Divides numbers below 2^31 with a multiplication.
struct Divisor {
  uint32_t value, magic, shift;

  static Divisor Of(uint32_t value) {
    uint32_t shift = 0;
    while (uint64_t(1) << shift < value) shift++;
    return {value, uint32_t((uint64_t(1) << (32 + shift)) / value + 1), shift};
  }

  // Leaves the quotient in `index`.
  JX_HOST_DEVICE uint32_t Remainder(uint32_t& index) const {
    uint32_t whole = index;
    index = (uint32_t(uint64_t(index) * magic >> 32) + index) >> shift;
    return whole - index * value;
  }

  struct Division {
    uint32_t quotient, remainder;
  };

  // Of any number whose quotient fits.
  JX_HOST_DEVICE Division Divide(uint64_t number) const {
    if (number > INT32_MAX) return {uint32_t(number / value), uint32_t(number % value)};
    uint32_t quotient = number;
    const uint32_t remainder = Remainder(quotient);
    return {quotient, remainder};
  }
};

struct Loop {
  Divisor length;
  int64_t stride[2];
};

struct Route {
  int32_t owner;
  int32_t bundle[2];
};

struct Step {
  std::byte* start[2];
  int accesses;
};

template <class Element, class Word>
JX_DEVICE Word Column(const Word* rows, int column) {
  constexpr int kElements = sizeof(Word) / sizeof(Element);
  struct Line {
    Element at[kElements];
  } line;
  JX_UNROLL
  for (int row = 0; row < kElements; row++)
    line.at[row] = BitCast<Line>(rows[row]).at[column % kElements];
  return BitCast<Word>(line);
}

struct CopyDescriptor {
  const Work* work;
  int64_t width;    // Bytes in one access.
  int64_t element;  // Less than `width` if a batch is transposed.
  uint32_t steps;   // In one piece.
  int32_t depth;
  Loop loops[kMaxLoops];  // Innermost first.
  Loop over_routes;
  int64_t leaf_stride[2], page_stride[2], subpage_stride[2];

  // Batches run along loops[level]. They have `accesses`, or one more up to `longer` on that loop.
  struct {
    int32_t level, accesses;
    uint32_t longer;
    int64_t stride[2];
  } batch;

  bool in_buffer[2];
  uint32_t owners;                     // In each queue.
  std::byte* buffers[2 * kMaxOwners];  // By tier, queue and owner: the first slot's first leaf.
  Route routes[kMaxRoutes];
  std::byte* leaves[kMaxLeaves];

  JX_HOST_DEVICE Step Find(const Piece& piece, uint32_t index) const {
    int64_t offset[2] = {};
    int accesses = batch.accesses;
    JX_UNROLL
    for (int level = 0; level < kMaxLoops; level++) {
      if (level == depth) break;
      uint32_t at = loops[level].length.Remainder(index);
      accesses += level == batch.level && at < batch.longer;
      offset[kSource] += at * loops[level].stride[kSource];
      offset[kTarget] += at * loops[level].stride[kTarget];
    }
    const Route& route = routes[over_routes.length.Remainder(index)];
    auto start = [&](End end) {
      const uint32_t buffer = in_buffer[end] ? uint32_t(piece.page[end]) >> kSlotBits : 0;
      const uint32_t page = piece.page[end] - (buffer << kSlotBits);
      return (in_buffer[end] ? buffers[buffer * owners + route.owner] : leaves[index]) +
             offset[end] + uint32_t(route.bundle[end]) * over_routes.stride[end] +
             index * leaf_stride[end] + page * page_stride[end] +
             uint32_t(piece.subpage[end]) * subpage_stride[end];
    };
    return {{start(kSource), start(kTarget)}, accesses};
  }

  // The types are those of `WithTypes`. `Memory` has the loads and stores.
  template <class Word, class Element, class Memory>
  JX_DEVICE void Run(const Step& step) const {
    constexpr int kElements = sizeof(Word) / sizeof(Element);
    const int accesses = kElements > 1 ? kElements : step.accesses;
    Word words[kBatch]{};
    JX_UNROLL
    for (int i = 0; i < kBatch; i++) {
      const std::byte* from = step.start[kSource] + i * batch.stride[kSource];
      if (i < accesses) words[i] = Memory::template Read<Word>(from);
    }
    JX_UNROLL
    for (int i = 0; i < kBatch; i++) {
      std::byte* to = step.start[kTarget] + i * batch.stride[kTarget];
      if (i < accesses) Memory::Write(to, kElements > 1 ? Column<Element>(words, i) : words[i]);
    }
  }
};

static_assert(sizeof(CopyDescriptor) <= 4096);

// Calls `body(Word{}, Element{})` with types of the copy's `width` and `element`.
template <class Body>
void WithTypes(const CopyDescriptor& copy, Body body) {
  auto with = [&](auto element, auto row) {
    copy.width == copy.element ? body(element, element) : body(row, element);
  };
  if (copy.element == 16) return with(Vector{}, Vector{});
  if (copy.element == 8) return with(uint64_t{}, Vector{});
  if (copy.element == 4) return with(uint32_t{}, Vector{});
  if (copy.element == 2) return with(uint16_t{}, Vector{});
  with(uint8_t{}, uint64_t{});
}

}  // namespace jx::kv
