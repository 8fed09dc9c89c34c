// The directory's half of a receive: claiming a request, and freeing it once it is copied.
#pragma once

#include "core/kv/side_ranks.h"

namespace jx::kv {

// Lists in `t.found` the slots that the target's pages could take from, and counts them in the
// work's tally. False if the request is not ready.
template <KvBlockLike Block>
JX_DEVICE bool FindSlots(const Transfer& t) {
  const int32_t request = *t.request;
  const int64_t parts_listed = int64_t(t.pages.length) * t.parts[kTarget];
  bool absent = true;
  t.directory.ForEachUsed<Block>([&](int32_t index, const Slot& slot) {
    if (slot.request != request || slot.state() != State::kReady) return;
    absent = false;
    if (slot.position != kSkipped && int64_t(slot.position) * t.parts[kSource] < parts_listed) {
      t.found[Block::AtomicIncrement(&t.work->tally)] = index;
    }
  });
  return !Block::All(absent);
}

// Makes a piece of each part of those slots that has a target. Returns how many pages get any.
template <KvBlockLike Block>
JX_DEVICE int32_t CutPieces(const Transfer& t) {
  Work& work = *t.work;
  const int32_t slots = work.tally;
  const Tier tier = slots ? t.directory.TierOf(t.found[0]) : kDevice;
  t.set.Clear<Block>();
  if (Block::Thread() == 0) work.tier = tier;
  int32_t pages = 0;
  ForEach<Block>(0, slots * t.parts[kSource], [&](uint32_t i) {
    const int32_t index = t.found[i / t.parts[kSource]], part = i % t.parts[kSource];
    const uint64_t at = uint64_t(t.directory.slots()[index].position) * t.parts[kSource] + part;
    const uint64_t position = at / t.parts[kTarget];
    if (position >= uint64_t(t.pages.length) || t.pages.entries[position] == kSkipped) return;
    const int32_t page = t.pages.entries[position];
    pages += t.set.Insert<Block>(page);
    work.pieces()[Block::AtomicIncrement(&work.count)] = {
        {index - t.directory.First(tier), page}, {part, int32_t(at - position * t.parts[kTarget])}};
  });
  return Sum<Block>(pages);
}

// A source is marked closed after its last send, so a request that is absent then never comes.
template <KvBlockLike Block>
JX_DEVICE Status Claim(const Transfer& t, int32_t listed, Presences sides) {
  const Directory& directory = t.directory;
  if (FindSlots<Block>(t)) {
    if (CutPieces<Block>(t) != listed) return kBadIndex;
    directory.Advance<Block>(*t.request, State::kReady, State::kReading);
    return kOk;
  }
  bool unknown = true;
  directory.ForEachEvicted<Block>(*t.request, [&](uint32_t&) { unknown = false; });
  if (!Block::All(unknown)) return kEvicted;
  return Block::All(sides.BothAreHere()) ? kNotReady : kBroken;
}

// Looks for the request again after each send. It polls its own device, without the lock.
template <KvBlockLike Block>
JX_DEVICE Status AwaitRequest(const Transfer& t, int32_t listed, Presences sides) {
  const Directory::Header& header = *t.directory.header;
  const uint64_t deadline = Block::Now() + t.timeout_ns;
  while (true) {
    uint64_t sends = 0;
    auto claim = [&] {
      sends = header.sends;
      return Claim<Block>(t, listed, sides);
    };
    const Status status = Locked<Block>(t, claim, [](Status) { return false; });
    if (status != kNotReady || !t.waits) return status;
    auto has_news = [&] { return Block::Load(&header.sends) != sends; };
    auto one_is_gone = [&](Presences now) { return !(sides = now).BothAreHere(); };
    const bool in_time =
        Block::Thread() != 0 ||
        (Block::Now() <= deadline &&
         (WaitUntil<Block>(t, deadline, has_news, one_is_gone) || !sides.BothAreHere()));
    if (!Block::All(in_time)) return kTimeout;
  }
}

struct OpenReceive {
  template <KvBlockLike Block>
  static JX_DEVICE void Run(const Transfer& t) {
    SideRanks<Block>(t).Open([&](bool in_range, int32_t listed, Presences sides) {
      return in_range && AllDiffer<Block>(t.pages, t.set) ? AwaitRequest<Block>(t, listed, sides)
                                                          : kBadIndex;
    });
  }
};

struct CloseReceive {
  template <KvBlockLike Block>
  static JX_DEVICE void Run(const Transfer& t) {
    if (t.work->status != kOk) return;
    SideRanks<Block>(t).Close([&] {
      t.directory.Free<Block>(*t.request, State::kReading);
      if (Block::Thread() == 0) t.directory.header->parts_received += t.work->count;
    });
  }
};

// Either side may drop a request that is ready. It is a call with nothing to move or close.
struct Release {
  template <KvBlockLike Block>
  static JX_DEVICE void Run(const Transfer& t) {
    SideRanks<Block>(t).Open([&](bool in_range, int32_t, Presences) {
      if (!in_range) return kBadIndex;
      return Locked<Block>(t, [&] {
        t.directory.ForgetEviction<Block>(*t.request);
        t.directory.Free<Block>(*t.request, State::kReady);
        return kOk;
      });
    });
  }
};

}  // namespace jx::kv
