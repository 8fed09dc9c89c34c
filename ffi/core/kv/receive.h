// The directory's half of a receive: claiming requests, and freeing them once they are copied.
//
// A note has a slot that was found, its position, and the entry that asked for it.
#pragma once

#include "core/kv/side_ranks.h"
#include "core/kv/window.h"

namespace jx::kv {

// `body(note, position, subpages)` for each subpage of a range of noted slots that has a target:
// the position in the target's list, and the subpage in the page at each end.
template <KvBlockLike Block, class Body>
JX_DEVICE void ForEachSubpage(const Transfer& t, int32_t begin, int32_t end, Body body) {
  const uint64_t from = t.subpages[kSource], into = t.subpages[kTarget];
  ForEach<Block>(begin * from, end * from, [&](uint64_t i) {
    const uint64_t noted = from == 1 ? i : i / from, subpage = i - noted * from;
    const Note note = t.notes[noted];
    const uint64_t at = note.position * from + subpage, position = into == 1 ? at : at / into;
    if (position >= uint64_t(t.pages.length)) return;
    const int32_t page = t.pages.entries[note.value * t.pages.length + position];
    if (page == kSkipped) return;
    body(note, int32_t(position),
         Piece{{note.subject, page}, {int32_t(subpage), int32_t(at - position * into)}});
  });
}

// Refuses the entries that are bad or list a page twice. It clears the marks for `Claim`. True
// if any entry is left. A barrier.
template <KvBlockLike Block>
JX_DEVICE bool CheckLists(const Transfer& t, const Window<Block>& window) {
  if (window.count() > 1 || window[0].listed > 1) {
    const uint32_t each = PageSet::SizeFor(t.pages.length);
    PageSet{t.set.table, window.count() * each}.template Clear<Block>();
    window.ForEachPage(0, window.count(), [&](int32_t i, int32_t, int32_t page) {
      if (!PageSet{t.set.table + i * each, each}.Insert<Block>(page)) window[i].is_bad = true;
    });
    Block::Sync();
  }
  bool none = true;
  window.ForEachEntry([&](int32_t, Entry& entry) {
    if (entry.is_bad) entry.status = kBadIndex;
    none &= entry.status != kPending;
  });
  if (t.subpages[kTarget] > 1) {
    PageSet{t.set.table, uint32_t(window.count() * t.pages.length)}.template Clear<Block>();
  }
  return !Block::All(none);
}

// Under the lock, takes the pending entries that are ready. True if any is still pending.
//
// A source is marked closed after its last send, so a request that is absent then never comes.
template <KvBlockLike Block>
JX_DEVICE bool Claim(const Transfer& t, const Directory& directory, const Window<Block>& window,
                     uint64_t ticket, Presences sides) {
  int32_t& notes = TalliesOf<Block>().notes;
  const int32_t noted = notes;
  const int64_t subpages_listed = int64_t(t.pages.length) * t.subpages[kTarget];
  const bool may_come = Block::All(sides.BothAreHere());
  bool absent = true;
  directory.ForEachUsed<Block>([&](int32_t index, const Slot& slot) {
    const int32_t i = slot.state() == State::kReady ? window.Find(slot.request) : -1;
    if (i < 0 || window[i].status != kPending) return;
    window[i].is_present = true;
    absent = false;
    if (slot.position == kSkipped ||
        int64_t(slot.position) * t.subpages[kSource] >= subpages_listed) {
      return;
    }
    t.notes[Block::AtomicIncrement(&notes)] = {index, slot.position, uint64_t(window.first() + i)};
  });
  directory.evicted().Visit<Block>(LedgerOf<Block>().evictions, [&](int32_t request) {
    if (const int32_t i = window.Find(request); i >= 0) window[i].is_in_ring = true;
    return false;
  });
  absent = Block::All(absent);

  // Where several subpages make up a listed page, the set's table has a mark for that page.
  ForEachSubpage<Block>(t, noted, notes, [&](const Note& note, int32_t position, const Piece&) {
    const int32_t i = note.value - window.first();
    int32_t* mark = t.set.table + i * t.pages.length + position;
    const bool is_new = t.subpages[kTarget] == 1 || Block::AtomicCas(mark, kSkipped, 0) == kSkipped;
    if (is_new) Block::AtomicIncrement(&window[i].filled);
  });
  Block::Sync();
  bool settled = true;
  window.ForEachEntry([&](int32_t, Entry& entry) {
    if (entry.status != kPending) return;
    entry.status = entry.is_present   ? (entry.filled == entry.listed ? kOk : kBadIndex)
                   : entry.is_in_ring ? kEvicted
                   : may_come         ? kPending
                                      : kBroken;
    settled &= entry.status != kPending;
  });
  settled = Block::All(settled);
  if (absent) return !settled;
  directory.ForEachUsed<Block>([&](int32_t index, const Slot& slot) {
    const int32_t i = slot.state() == State::kReady ? window.Find(slot.request) : -1;
    if (i < 0 || window[i].status != kOk) return;
    directory.slots()[index].stamp = Slot::Stamp(ticket, State::kReading);
  });
  return !settled;
}

// Looks for a window's requests again after each send, and returns the status of those that are
// left. It polls its own directory, without the lock.
template <KvBlockLike Block>
JX_DEVICE Status AwaitRequests(const Transfer& t, const LockClient& client, Lock<Block>& lock,
                               const Window<Block>& window, uint64_t deadline, uint64_t& ticket,
                               Presences& sides) {
  const uint64_t* changes = &client.directory.header->changes;
  JX_NO_UNROLL
  while (true) {
    uint64_t seen = 0;
    bool pending = false;
    auto claim = [&] {
      Ledger& ledger = LedgerOf<Block>();
      if (Block::Thread() == 0) seen = *changes;
      if (!ticket) ticket = ledger.claims + 1;
      pending = Claim<Block>(t, client.directory, window, ticket, sides);
      if (Block::Thread() == 0) ledger.claims = Max(ledger.claims, ticket);
      return false;
    };
    if (!lock.Run(client, claim)) return kBroken;
    if (!pending || !t.waits) return kNotReady;
    lock.Release();
    auto has_news = [&] { return Block::Load(changes) != seen; };
    auto one_is_gone = [&](Presences now) { return !(sides = now).BothAreHere(); };
    const bool in_time =
        Block::Thread() != 0 ||
        (Block::Now() <= deadline &&
         (WaitUntil<Block>(client, deadline, has_news, one_is_gone) || !sides.BothAreHere()));
    if (!Block::All(in_time)) return kTimeout;
  }
}

// Makes a piece of each subpage that an entry has claimed. Where entries have a target in common,
// the last one's subpage is kept: they are then cut again one by one, backwards.
template <KvBlockLike Block>
JX_DEVICE void CutPieces(const Transfer& t, int32_t queue, Lock<Block>& lock) {
  Tallies& tallies = TalliesOf<Block>();
  const int32_t count = t.entries.count;
  JX_NO_UNROLL
  for (int32_t only = count; only >= 0; only--) {  // `count` stands for all.
    if (count > 1 && only >= count - 1) {
      if (Block::Thread() == 0) tallies.pieces = 0;
      PageSet{t.set.table, uint32_t(PageSet::SizeFor(t.max_pieces))}.template Clear<Block>();
    }
    bool apart = true;
    ForEachSubpage<Block>(t, 0, tallies.notes, [&](const Note& note, int32_t, Piece piece) {
      const int32_t entry = note.value;
      if ((only < count && entry != only) || t.entries.statuses[entry] != kOk) return;
      const PageSet targets{t.set.table, uint32_t(PageSet::SizeFor(t.max_pieces))};
      if (count > 1 && !targets.Insert<Block>(piece.page[kTarget] * t.subpages[kTarget] +
                                              piece.subpage[kTarget])) {
        apart = false;
        return;
      }
      piece.page[kSource] = t.PageOf(queue, piece.page[kSource]);
      t.work->pieces()[Block::AtomicIncrement(&tallies.pieces)] = piece;
    });
    if (Block::All(apart) && only == count) return;
    lock.Release();
  }
}

struct OpenReceive {
  template <KvBlockLike Block>
  static JX_DEVICE void Run(const Transfer& t) {
    SideRanks<Block>(t).Open([&](uint32_t, Presences sides, Lock<Block>& lock) {
      const LockClient client = t.ClientOf(t.Replica());
      const uint64_t deadline = Block::Now() + t.timeout_ns;
      uint64_t ticket = 0;
      bool any = false;
      Window<Block> window(t, client.queue);
      JX_NO_UNROLL
      do {
        lock.Release();
        if (CheckLists<Block>(t, window)) {
          const Status rest =
              AwaitRequests<Block>(t, client, lock, window, deadline, ticket, sides);
          if (rest == kBroken) {
            bool has_none = !any;
            window.ForEachEntry([&](int32_t, Entry& entry) { has_none &= entry.status != kOk; });
            if (!Block::All(has_none)) AbandonSlots<Block>(t);
            return kBroken;
          }
          window.ForEachEntry([&](int32_t, Entry& entry) {
            if (entry.status == kPending) entry.status = rest;
          });
        }
        any |= window.Report();
      } while (window.Advance());
      if (!any) return kNotReady;
      if (Block::Thread() == 0) t.tickets[client.queue] = ticket;
      CutPieces<Block>(t, client.queue, lock);
      return kOk;
    });
  }
};

struct CloseReceive {
  template <KvBlockLike Block>
  static JX_DEVICE void Run(const Transfer& t) {
    if (t.work->status != kOk) return;
    SideRanks<Block>(t).Close([&](const Directory& directory, uint64_t ticket) {
      int32_t& received = NewTally<Block>();
      ForEach<Block>(0, t.entries.count, [&](int32_t i) {
        if (t.entries.statuses[i] == kOk) Block::AtomicIncrement(&received);
      });
      directory.Sweep<Block>([&](int32_t, const Slot& slot) {
        return slot.stamp == Slot::Stamp(ticket, State::kReading) ? State::kFree : slot.state();
      });
      directory.Announce<Block>();
      if (Block::Thread() != 0) return;
      LedgerOf<Block>().requests -= received;
      LedgerOf<Block>().subpages_received += t.work->count;
    });
  }
};

}  // namespace jx::kv
