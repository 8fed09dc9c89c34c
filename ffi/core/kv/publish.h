// The end of a send: its requests become ready, and each gets its record in the table of arrivals.
#pragma once

#include "core/kv/arguments.h"

namespace jx::kv {

// What an entry's slots add up to. An entry that was evicted or cancelled meanwhile has no slot.
struct Totals {
  int32_t slot, size, pages;
};

static_assert(sizeof(Totals) <= sizeof(Note));

// The target pages that a listed page has tokens for, less one that an earlier page has too.
JX_DEVICE int32_t NewTargetPages(const Transfer& t, int32_t entry, int32_t position) {
  if (position == kSkipped) return 0;
  const int64_t from = t.subpages[kSource], into = t.subpages[kTarget];
  if (into == 1) return from;
  const int32_t* list = t.pages.entries + entry * t.pages.length;
  const int64_t first = position * from / into, last = (position * from + from - 1) / into;
  JX_NO_UNROLL
  for (int32_t end = position; end * from > first * into; end--) {
    if (list[end - 1] != kSkipped) return last - first;
  }
  return last - first + 1;
}

// Under the lock. Entry i has the age `ticket + i`.
template <KvBlockLike Block>
JX_DEVICE void PublishEntries(const Transfer& t, const Directory& directory, uint64_t ticket) {
  struct Few {
    Totals of[Block::kWindow];
  };
  const int32_t count = t.entries.count;
  Totals* totals = count <= Block::kWindow ? Block::template Shared<Few>().of
                                           : reinterpret_cast<Totals*>(t.notes);
  ForEach<Block>(0, count, [&](int32_t entry) { totals[entry] = {}; });
  directory.Publish<Block>(ticket, count, [&](int32_t index, const Slot& slot) {
    const int32_t entry = slot.age() - ticket;
    if (Block::AtomicIncrement(&totals[entry].size) == 0) totals[entry].slot = index;
    Block::AtomicAdd(&totals[entry].pages, NewTargetPages(t, entry, slot.position));
  });
  const uint32_t fields = directory.arrivals.fields();
  ForEach<Block>(0, count * fields, [&](uint32_t at) {
    const int32_t entry = t.entries.Of(at, fields), field = at - entry * fields;
    const Totals own = totals[entry];
    if (!own.size) return;
    const int32_t word = entry * t.metadata_size + field - Arrivals::kMetadata;
    const int32_t value = field == Arrivals::kRequest ? t.entries.requests[entry]
                          : field == Arrivals::kSize  ? own.size
                          : field == Arrivals::kPages ? own.pages
                          : t.metadata                ? t.metadata[word]
                                                      : 0;
    directory.arrivals.Write<Block>(own.slot, ticket + entry, field, value);
  });
}

}  // namespace jx::kv
