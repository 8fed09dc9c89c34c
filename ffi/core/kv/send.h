// The directory's half of a send: finding room for a request, and publishing it once it is copied.
#pragma once

#include "core/kv/evict.h"
#include "core/kv/side_ranks.h"

namespace jx::kv {

// Lists the pages as pieces. Until `TakeSlots`, a piece's target is its position in the list.
template <KvBlockLike Block>
JX_DEVICE void ListPages(const Transfer& t) {
  ForEach<Block>(0, t.pages.length, [&](int32_t position) {
    const int32_t page = t.pages.entries[position];
    if (page == kSkipped) return;
    t.work->pieces()[Block::AtomicIncrement(&t.work->count)] = {{page, position}, {}};
  });
  Block::Sync();
}

// Takes low slots first, which keeps `top`, and so every search, small. `top` is that of the slots
// that were in use before.
template <KvBlockLike Block>
JX_DEVICE void TakeSlots(const Transfer& t, Tier tier, int32_t size, int32_t top) {
  const Directory& directory = t.directory;
  Directory::Header& header = *directory.header;
  Work& work = *t.work;
  const uint64_t stamp = Slot::Stamp(header.ages + 1, State::kWriting);
  // So many slots are sure to have enough free ones among them.
  const int32_t first = directory.First(tier), end = first + header.used[tier] + size;
  directory.ForEachSlot<Block>(first, end, [&](int32_t index, const Slot& slot) {
    if (slot.state() != State::kFree) return;
    const int32_t taken = Block::AtomicIncrement(&work.tally);
    if (taken >= size) return;
    int32_t position = kSkipped;
    if (taken < work.count) {
      position = work.pieces()[taken].page[kTarget];
      work.pieces()[taken].page[kTarget] = index - first;
    }
    directory.slots()[index] = {*t.request, position, stamp};
  });
  Block::Sync();
  if (Block::Thread() != 0) return;
  work.tier = tier;
  header.top = Max(top, end);
  header.ages++;
  header.requests++;
  header.used[tier] += size;
  header.overflows += tier == kHost;
}

template <KvBlockLike Block>
JX_DEVICE Status Reserve(const Transfer& t, bool in_range, int32_t listed, Presences sides) {
  const Directory& directory = t.directory;
  const int32_t request = *t.request, size = Max(listed, 1);
  if (!Block::All(sides[kTarget] == kHere)) return kBroken;
  if (!in_range) return kBadIndex;
  if (size > Max(directory.capacity[kDevice], directory.capacity[kHost])) return kTooLarge;

  bool is_new = true;
  int32_t top = 0;
  directory.ForEachUsed<Block>([&](int32_t index, const Slot& slot) {
    is_new &= slot.request != request;
    top = index + 1;
  });
  if (!Block::All(is_new)) return kDuplicate;
  top = Largest<Block>(top);

  Tier tier;
  if (!MakeRoom<Block>(t, size, tier)) return kFull;
  directory.ForgetEviction<Block>(request);
  ListPages<Block>(t);
  TakeSlots<Block>(t, tier, size, top);
  return kOk;
}

struct OpenSend {
  template <KvBlockLike Block>
  static JX_DEVICE void Run(const Transfer& t) {
    SideRanks<Block>(t).Open([&](bool in_range, int32_t listed, Presences sides) {
      auto reserve = [&] {
        const Status status = Reserve<Block>(t, in_range, listed, sides);
        if (Block::Thread() == 0 && status != kOk) t.directory.header->refusals++;
        return status;
      };
      return Locked<Block>(t, reserve, [](Status status) { return status != kOk; });
    });
  }
};

struct CloseSend {
  template <KvBlockLike Block>
  static JX_DEVICE void Run(const Transfer& t) {
    if (t.work->status != kOk) return;
    SideRanks<Block>(t).Close([&] {
      t.directory.Advance<Block>(*t.request, State::kWriting, State::kReady);
      if (Block::Thread() != 0) return;
      Directory::Header& header = *t.directory.header;
      header.pages_sent += t.work->count;
      Block::Store(&header.sends, header.sends + 1);
    });
  }
};

}  // namespace jx::kv
