// How the ranks of one replica act as one. Rank 0 decides, so that all return the same statuses.
//
// A call is three launches: `Open` finds the pieces, the copy kernels move them, and `Close`
// records it. The first and the last are one block each. A back end may fuse the three.
#pragma once

#include "core/exchange.h"
#include "core/kv/arguments.h"

namespace jx::kv {

struct Summary {
  uint32_t queues;       // A bit for each that an entry is for.
  uint32_t checksum[2];  // Of all that the entries say, in their order.
  uint32_t is_spoilt;    // A workspace has failed on this rank: see gates.h.
};

template <KvBlockLike Block>
JX_DEVICE Summary Summarise(const Transfer& t) {
  auto combine = [](const Summary& a, const Summary& b) {
    return Summary{a.queues | b.queues,
                   {a.checksum[0] + b.checksum[0], a.checksum[1] + b.checksum[1]},
                   a.is_spoilt | b.is_spoilt};
  };
  const bool is_spoilt = SeesFailure<Block>(t.gates);
  Summary own{};
  auto add = [&](uint32_t queues, uint32_t place, uint32_t value) {
    const uint64_t hash = Scramble(uint64_t(place) << 32 | value);
    own = combine(own, {queues, {uint32_t(hash), uint32_t(hash >> 32)}});
  };
  const uint32_t count = t.entries.count, length = t.pages.length;
  ForEach<Block>(0, count, [&](uint32_t entry) {
    if (t.entries.IsIdle(entry)) return;
    add(1u << t.QueueOf(entry), 1 + entry, t.entries.requests[entry]);
    if (t.to) add(0, 1 + count + entry, t.to[entry]);
  });
  ForEach<Block>(0, count * length, [&](uint32_t at) {
    const int32_t page = t.pages.entries[at];
    if (page != kSkipped && !t.entries.IsIdle(at / length)) add(0, 1 + 2 * count + at, page);
  });
  ForEach<Block>(0, t.metadata ? count * t.metadata_size : 0, [&](uint32_t at) {
    if (!t.entries.IsIdle(at / t.metadata_size)) add(0, ~at, t.metadata[at]);
  });
  own.is_spoilt = is_spoilt;
  return Block::Reduce(own, combine);
}

// For a call that cannot give back the slots that it holds. Only a side that is marked lost has
// them taken from it by a reset.
template <KvBlockLike Block>
JX_DEVICE void AbandonSlots(const Transfer& t) {
  if (Block::Thread() == 0) t.status_page->MarkLost<Block>(t.side);
}

template <KvBlockLike Block>
class SideRanks {
 public:
  // On CUDA, `transfer` must be a __grid_constant__ argument.
  JX_DEVICE explicit SideRanks(const Transfer& transfer)
      : t_(transfer), exchange_(transfer.peers) {}

  // 1. Every rank tells rank 0 a checksum of its entries. They must be equal. If a workspace has
  //    failed on any rank, every entry gives kBroken, and the link stays as it was.
  // 2. Rank 0 runs `decide(queues, sides)`, which gives each entry that is not idle a status, and
  //    makes the pieces. It returns kOk if there is something to close, kNotReady if not, or
  //    kBroken for all entries. `queues` has a bit for each that an entry is for. `sides` is from
  //    before any lock is taken, and true in thread 0 alone.
  // 3. Rank 0 hands the statuses and the work to the others.
  template <class Decide>
  JX_DEVICE void Open(Decide decide) {
    Presences sides{};
    if (Block::Thread() == 0) {
      TalliesOf<Block>() = {};
      // Early, so that step 1 hides its latency.
      if (leads() && exchange_.ok()) sides = t_.status_page->Look<Block>();
    }
    ForEach<Block>(0, t_.replicas[kTarget], [&](int32_t queue) { t_.tickets[queue] = 0; });
    ForEach<Block>(0, t_.entries.count, [&](int32_t i) { t_.entries.statuses[i] = kNotReady; });
    Summary summary = Summarise<Block>(t_);
    bool ok = RanksMatch(summary);
    if (ok && leads()) {
      const Status status = Block::All(sides[t_.side] != kLost && !summary.is_spoilt)
                                ? decide(summary.queues, sides)
                                : kBroken;
      Block::Sync();
      const Work work{status, status == kOk ? TalliesOf<Block>().pieces : 0};
      if (Block::Thread() == 0) *t_.work = work;
      if (status == kBroken) BreakAll<Block>(t_.entries);
      JX_NO_UNROLL
      for (int peer = 1; peer < exchange_.size(); peer++) {
        Inbox& inbox = InboxOf(peer);
        Copy(work, t_.work->pieces(), t_.entries.statuses, inbox.work, inbox.statuses);
      }
      SignalOthers();
      if (status == kBroken) TellIfFailed();
    } else if (ok && (ok = AwaitLeader())) {
      const Inbox& inbox = InboxOf(exchange_.rank());
      Copy(inbox.work, inbox.work.pieces(), inbox.statuses, *t_.work, t_.entries.statuses);
    }
    if (ok) return;
    if (Block::Thread() == 0) *t_.work = {kBroken};
    BreakAll<Block>(t_.entries);
    TellIfFailed();
  }

  // 4. Every rank tells rank 0 that its copies have finished.
  // 5. Rank 0 runs `record(directory, ticket)` under the lock of each queue that has a ticket.
  // 6. It tells the others, so that no rank reports a call before the other side can see it.
  template <class Record>
  JX_DEVICE void Close(Record record) {
    if (leads()) {
      ForEachOther([&](int peer) { exchange_.Await(peer, peer); });
    } else if (Block::Thread() == 0) {
      exchange_.Signal(0, exchange_.rank());
    }
    bool ok = exchange_.AwaitHandshake();
    if (ok && leads()) {
      JX_NO_UNROLL
      for (int32_t queue = 0; queue < t_.replicas[kTarget] && ok; queue++) {
        const uint64_t ticket = t_.tickets[queue];
        if (!ticket) continue;
        const LockClient client = t_.ClientOf(queue);
        ok = Locked<Block>(client, [&] { return record(client.directory, ticket), true; });
      }
      if (!ok && t_.side == kTarget) AbandonSlots<Block>(t_);
      ForEachOther([&](int peer) { exchange_.Send(peer, 0, {uint32_t(ok ? kOk : kBroken)}); });
    } else if (ok) {
      ok = Block::All(Block::Thread() != 0 || exchange_.Receive(0, 0).words[0] == kOk);
    }
    if (ok) return;
    BreakAll<Block>(t_.entries);
    TellIfFailed();
  }

 private:
  JX_DEVICE bool leads() const { return exchange_.rank() == 0; }

  // A side that has failed tells the other, which would wait for it or send to it for ever. A
  // failed group still has its memory, unlike a closed one.
  JX_DEVICE void TellIfFailed() {
    if (Block::Thread() == 0 && Block::Load(&t_.peers.control->state) == t_.peers.generation + 1) {
      t_.status_page->MarkLost<Block>(t_.side);
    }
  }

  template <class Body>
  JX_DEVICE void ForEachOther(Body body) {
    ForEach<Block>(1, exchange_.size(), body);
  }

  // In rank 0, the thread that hears from a spoilt rank then has `summary.is_spoilt`.
  JX_DEVICE bool RanksMatch(Summary& summary) {
    const Vector own = Sanitize({summary.checksum[0], summary.checksum[1], summary.is_spoilt});
    if (!leads() && Block::Thread() == 0) exchange_.Send(0, exchange_.rank(), own);
    if (!exchange_.AwaitHandshake()) return false;
    if (!leads()) return true;
    int32_t differs = 0;
    ForEachOther([&](int peer) {
      const Vector theirs = exchange_.Receive(peer, peer);
      summary.is_spoilt |= theirs.words[2];
      for (int i = 0; i < 2; i++) {
        if (exchange_.ok() && theirs.words[i] != own.words[i]) differs = peer;
      }
    });
    differs = Largest<Block>(differs);
    if (differs && Block::Thread() == 0) FailWith(differs);
    return exchange_.AwaitHandshake();
  }

  // Raises this rank's own alarm, which a wait then finds and reports.
  JX_DEVICE void FailWith(int peer) {
    Header& header = *t_.peers.header();
    header.failures[0] = {Cause::kMismatch, 0, int16_t(peer), t_.peers.call, t_.other_call};
    Block::StoreRelease(&header.alarm, 1u);
    exchange_.Wait(peer, [] { return false; });
  }

  JX_DEVICE void SignalOthers() {
    Block::Sync();
    ForEachOther([&](int peer) { exchange_.Signal(peer, 0); });
  }

  JX_DEVICE bool AwaitLeader() {
    if (Block::Thread() == 0) exchange_.Await(0, 0);
    return exchange_.AwaitHandshake();
  }

  JX_DEVICE Inbox& InboxOf(int rank) const {
    return *reinterpret_cast<Inbox*>(exchange_.Bulk(rank));
  }

  JX_DEVICE void Copy(Work work, const Piece* pieces, const int32_t* statuses, Work& to,
                      int32_t* to_statuses) const {
    if (Block::Thread() == 0) to = work;
    ForEach<Block>(0, t_.entries.count, [&](int32_t i) { to_statuses[i] = statuses[i]; });
    ForEach<Block>(0, work.count, [&](int32_t i) { to.pieces()[i] = pieces[i]; });
  }

  const Transfer& t_;
  Exchange<Block> exchange_;
};

}  // namespace jx::kv
