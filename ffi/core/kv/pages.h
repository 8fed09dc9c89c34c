// Checking lists of pages, with one block.
#pragma once

#include <type_traits>

#include "core/kv/block.h"
#include "core/kv/work.h"

namespace jx::kv {

inline constexpr int32_t kSkipped = -1;

// Neither bound is negative. A one-block kernel's time follows its instructions, so the index is no
// wider than `end`.
template <KvBlockLike Block, class Bound, class Body>
JX_DEVICE void ForEach(std::type_identity_t<Bound> begin, Bound end, Body body) {
  using Index = std::make_unsigned_t<Bound>;
  JX_NO_UNROLL
  for (Index i = Index(begin) + Block::Thread(); i < Index(end); i += Block::Threads()) body(i);
}

// The same from the block's last thread down, so that it runs beside what the first warp does.
template <KvBlockLike Block, class Body>
JX_DEVICE void ForEachOnLastThreads(int32_t begin, int32_t end, Body body) {
  const int32_t threads = Block::Threads();
  JX_NO_UNROLL
  for (int32_t i = begin + threads - 1 - Block::Thread(); i < end; i += threads) body(i);
}

template <KvBlockLike Block>
JX_DEVICE int32_t Largest(int32_t value) {
  return Block::Reduce(value, [](int32_t a, int32_t b) { return Max(a, b); });
}

JX_HOST_DEVICE uint64_t Scramble(uint64_t x) {
  x = (x ^ x >> 32) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 29) * 0x9e3779b97f4a7c15;
  return x ^ x >> 32;
}

struct PageList {
  const int32_t* entries;
  int32_t length;
  int32_t pool;

  JX_DEVICE bool InPool(int32_t page) const { return page >= 0 && page < pool; }
};

// A hash set in scratch memory, so that its cost follows the list and not the pool.
struct PageSet {
  int32_t* table;
  uint32_t size;

  // Over half of it stays empty.
  static JX_HOST_DEVICE size_t SizeFor(size_t listed) { return 2 * listed + 1; }

  template <KvBlockLike Block>
  JX_DEVICE void Clear() const {
    ForEach<Block>(0, size, [&](int64_t i) { table[i] = kSkipped; });
    Block::Sync();
  }

  // False if it was there already.
  template <KvBlockLike Block>
  JX_DEVICE bool Insert(int32_t page) const {
    for (uint32_t at = Home(page);; at = Next(at)) {
      int32_t held = Block::AtomicCas(table + at, kSkipped, page);
      if (held == kSkipped || held == page) return held == kSkipped;
    }
  }

  // After a barrier.
  JX_DEVICE bool Contains(int32_t page) const {
    uint32_t at = Home(page);
    while (table[at] != page && table[at] != kSkipped) at = Next(at);
    return table[at] == page;
  }

  JX_DEVICE uint32_t Home(int32_t page) const { return (Scramble(page) >> 32) * size >> 32; }
  JX_DEVICE uint32_t Next(uint32_t at) const { return at + 1 == size ? 0 : at + 1; }
};

// The arguments of `PairPages`.
struct Pairing {
  PageList pages[2];
  PageSet set;
  Work* work;
  int32_t* status;
};

// The pieces of copy_pages. They may run in any order, because no page is both read and written.
template <KvBlockLike Block>
JX_DEVICE void PairPages(const Pairing& pairing) {
  const PageList &sources = pairing.pages[kSource], &targets = pairing.pages[kTarget];
  Work& work = *pairing.work;
  bool good = true;
  auto for_each_pair = [&](auto body) {
    ForEach<Block>(0, sources.length, [&](int64_t i) {
      int32_t source = sources.entries[i], target = targets.entries[i];
      if (source != kSkipped && target != kSkipped) body(source, target);
    });
    good = Block::All(good);
  };
  if (Block::Thread() == 0) work = {};
  pairing.set.Clear<Block>();
  for_each_pair([&](int32_t source, int32_t target) {
    good &= sources.InPool(source) && targets.InPool(target) && pairing.set.Insert<Block>(target);
  });
  for_each_pair([&](int32_t source, int32_t target) {
    if (source == target) return;
    good &= !pairing.set.Contains(source);
    work.pieces()[Block::AtomicIncrement(&work.count)] = {{source, target}, {}};
  });
  if (Block::Thread() != 0) return;
  if (!good) work = {kBadIndex};
  *pairing.status = work.status;
}

}  // namespace jx::kv
