// How the ranks of one replica act as one. Rank 0 decides, so that all return the same statuses.
//
// A call is three launches: `Open` finds the pieces, the copy kernels move them, and `Close`
// records it. The first and the last are one block each.
#pragma once

#include "core/exchange.h"
#include "core/kv/arguments.h"

namespace jx::kv {

struct Summary {
  int32_t queues;       // A bit for each that an entry is for.
  int32_t checksum[2];  // Of all that the entries say, in their order.
  int32_t is_spoilt;    // A workspace has failed on this rank: see gates.h.
};

// Few threads have anything to add, so atomics are quicker than a reduction. A barrier.
template <KvBlockLike Block>
JX_DEVICE Summary Summarise(const Transfer& t) {
  Summary& all = Block::template Shared<Summary>();
  if (Block::Thread() == 0) all = {};
  Block::Sync();
  if (SeesFailure<Block>(t.gates)) Block::AtomicOr(&all.is_spoilt, 1);
  uint32_t checksum[2] = {};
  auto add = [&](uint32_t place, uint32_t value) {
    const uint64_t hash = Scramble(uint64_t(place) << 32 | value);
    checksum[0] += hash;
    checksum[1] += hash >> 32;
  };
  const uint32_t count = t.entries.count, length = t.pages.length;
  ForEach<Block>(0, count * length, [&](uint32_t at) {
    const int32_t page = t.pages.entries[at];
    const bool is_idle = t.entries.IsIdle(t.entries.Of(at, length));
    if (page != kSkipped && !is_idle) add(1 + 2 * count + at, page);
  });
  ForEach<Block>(0, count, [&](uint32_t entry) {
    if (t.entries.IsIdle(entry)) return;
    Block::AtomicOr(&all.queues, 1u << t.QueueOf(entry));
    add(1 + entry, t.entries.requests[entry]);
    if (t.to) add(1 + count + entry, t.to[entry]);
  });
  ForEach<Block>(0, t.metadata ? count * t.metadata_size : 0, [&](uint32_t at) {
    if (!t.entries.IsIdle(t.entries.Of(at, t.metadata_size))) add(~at, t.metadata[at]);
  });
  if (checksum[0] | checksum[1]) {
    Block::AtomicAdd(&all.checksum[0], checksum[0]);
    Block::AtomicAdd(&all.checksum[1], checksum[1]);
  }
  Block::Sync();
  return all;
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
  // 2. Rank 0 runs `decide(queues, sides, lock)`, which gives each entry that is not idle a status,
  //    and makes the pieces. It returns kOk if there is something to close, kNotReady if not, or
  //    kBroken for all entries. `queues` has a bit for each that an entry is for. `sides` is from
  //    before any lock is taken, in one thread. The others have both sides here.
  // 3. Rank 0 hands the statuses and the work to the others, and meanwhile releases the lock.
  template <class Decide>
  JX_DEVICE void Open(Decide decide) {
    Presences sides{};
    if (Block::Thread() == 0) TalliesOf<Block>() = {};
    // Step 1 hides its latency, since a middle warp has nothing else to load.
    if (Block::Thread() == Block::Threads() / 2 && leads() && exchange_.ok()) {
      sides = t_.status_page->Look<Block>();
    }
    ForEach<Block>(0, t_.replicas[kTarget], [&](int32_t queue) { t_.tickets[queue] = 0; });
    ForEach<Block>(0, t_.entries.count, [&](int32_t i) { t_.entries.statuses[i] = kNotReady; });
    Summary summary = Summarise<Block>(t_);
    bool ok = RanksMatch(summary);
    if (ok && leads()) {
      const Status status = Block::All(sides[t_.side] != kLost && !summary.is_spoilt)
                                ? decide(summary.queues, sides, lock_)
                                : kBroken;
      Block::Sync();
      const Work work{status, status == kOk ? TalliesOf<Block>().pieces : 0};
      if (Block::Thread() == 0) *t_.work = work;
      if (status == kBroken) BreakAll<Block>(t_.entries);
      HandOut(work);
      if (status == kBroken) TellIfFailed();
    } else if (ok && (ok = AwaitLeader())) {
      TakeIn();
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
    bool ok = true;
    if (leads()) {
      bool has_heard = false;
      JX_NO_UNROLL
      for (int32_t queue = 0; queue < t_.replicas[kTarget] && ok; queue++) {
        const uint64_t ticket = t_.tickets[queue];
        if (t_.replicas[kTarget] > 1 && !ticket) continue;  // One queue need not wait for the load.
        const LockClient client = t_.ClientOf(queue);
        if (!has_heard && !(has_heard = ok = AwaitOthers(client))) break;
        ok = lock_.Run(client, [&] { return record(client.directory, ticket), true; });
      }
      if (has_heard) {
        if (!ok && t_.side == kTarget) AbandonSlots<Block>(t_);
        ForEachOther([&](int peer) { exchange_.Send(peer, 0, {uint32_t(ok ? kOk : kBroken)}); });
      }
    } else {
      if (Block::Thread() == 0) exchange_.Signal(0, exchange_.rank());
      ok = exchange_.AwaitHandshake() &&
           Block::All(Block::Thread() != 0 || exchange_.Receive(0, 0).words[0] == kOk);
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
    const Vector own = Sanitize({uint32_t(summary.checksum[0]), uint32_t(summary.checksum[1]),
                                 uint32_t(summary.is_spoilt)});
    if (!leads() && Block::Thread() == 0) exchange_.Send(0, exchange_.rank(), own);
    int32_t differs = 0;
    if (leads()) {
      ForEachOther([&](int peer) {
        const Vector theirs = exchange_.Receive(peer, peer);
        summary.is_spoilt |= theirs.words[2];
        if (theirs.words[0] != own.words[0] || theirs.words[1] != own.words[1]) differs = peer;
      });
    }
    if (!exchange_.AwaitHandshake()) return false;
    if (!leads() || Block::All(!differs)) return true;
    differs = Largest<Block>(differs);
    if (Block::Thread() == 0) FailWith(differs);
    return exchange_.AwaitHandshake();
  }

  // Raises this rank's own alarm, which a wait then finds and reports.
  JX_DEVICE void FailWith(int peer) {
    Header& header = *t_.peers.header();
    header.failures[0] = {Cause::kMismatch, 0, int16_t(peer), t_.peers.call, t_.other_call};
    Block::StoreRelease(&header.alarm, 1u);
    exchange_.Wait(peer, [] { return false; });
  }

  // The others' flags follow rank 0's copies by about the time that the lock takes. So rank 0 takes
  // the lock meanwhile, and keeps it if the flags come within a few polls.
  JX_DEVICE bool AwaitOthers(const LockClient& client) {
    constexpr int kPolls = 16;
    uint32_t late = 0;  // A bit for each of this thread's peers whose flag has not come.
    if (Block::All(exchange_.ok())) {
      ForEachOnLastThreads<Block>(1, exchange_.size(), [&](int peer) {
        uint32_t* flag = exchange_.AddressOf(peer)->words;
        int polls = 0;
        JX_NO_UNROLL
        while (polls < kPolls && Block::LoadAcquire(flag)) polls++;
        polls < kPolls ? Block::Store(flag, +kSentinel) : void(late |= 1u << peer);
      });
      lock_.Take(client);
      if (!Block::All(!late)) {
        lock_.Release();
        ForEachOnLastThreads<Block>(1, exchange_.size(), [&](int peer) {
          if (late >> peer & 1) exchange_.Await(peer, peer);
        });
      }
    }
    return exchange_.AwaitHandshake();
  }

  JX_DEVICE bool AwaitLeader() {
    if (Block::Thread() == 0) exchange_.Await(0, 0);
    return exchange_.AwaitHandshake();
  }

  JX_DEVICE Inbox& InboxOf(int rank) const {
    return *reinterpret_cast<Inbox*>(exchange_.Bulk(rank));
  }

  // The first warp and the last each make one load, and then one fence.
  JX_DEVICE void HandOut(const Work& work) {
    auto to_others = [&](auto store) {
      JX_NO_UNROLL
      for (int peer = 1; peer < exchange_.size(); peer++) store(InboxOf(peer));
    };
    Block::Sync();
    ForEachOnLastThreads<Block>(0, t_.entries.count, [&](int32_t i) {
      to_others([&, status = t_.entries.statuses[i]](Inbox& inbox) { inbox.statuses[i] = status; });
    });
    ForEach<Block>(0, 1 + work.count, [&](int32_t i) {
      to_others([&, row = t_.work->rows()[i]](Inbox& inbox) { inbox.work.rows()[i] = row; });
    });
    Block::Sync();
    lock_.Release();
    ForEachOnLastThreads<Block>(1, exchange_.size(), [&](int peer) { exchange_.Signal(peer, 0); });
  }

  // A short list is copied whole, which saves waiting for its length.
  JX_DEVICE void TakeIn() const {
    Inbox& inbox = InboxOf(exchange_.rank());
    ForEachOnLastThreads<Block>(0, t_.entries.count,
                                [&](int32_t i) { t_.entries.statuses[i] = inbox.statuses[i]; });
    const int32_t count = t_.max_pieces < Block::Threads() ? t_.max_pieces : inbox.work.count;
    ForEach<Block>(0, 1 + count, [&](int32_t i) { t_.work->rows()[i] = inbox.work.rows()[i]; });
  }

  const Transfer& t_;
  Exchange<Block> exchange_;
  Lock<Block> lock_;
};

}  // namespace jx::kv
