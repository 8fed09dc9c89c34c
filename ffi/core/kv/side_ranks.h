// How the ranks of one side act as one. Rank 0 decides, so that all return the same status.
//
// A call is three launches: `Open` finds the pieces, the moves copy them, and `Close` records it.
// The first and the last are one block each.
#pragma once

#include "core/exchange.h"
#include "core/kv/arguments.h"
#include "core/kv/lock.h"

namespace jx::kv {

template <KvBlockLike Block>
class SideRanks {
 public:
  // On CUDA, `transfer` must be a __grid_constant__ argument.
  JX_DEVICE explicit SideRanks(const Transfer& transfer)
      : t_(transfer), exchange_(transfer.peers) {}

  // 1. Every rank tells rank 0 its request and a checksum of its pages. They must be equal.
  // 2. Rank 0 runs `decide(in_range, listed, sides)`. That gives a status, and with kOk fills in
  //    the work. `sides` is from before the lock is taken, and true in thread 0 alone.
  // 3. Rank 0 hands the work to the others.
  template <class Decide>
  JX_DEVICE void Open(Decide decide) {
    Presences sides{};
    if (Block::Thread() == 0) {
      *t_.work = {};
      // Early, so that step 1 hides its latency.
      if (leads() && exchange_.ok()) sides = t_.board->Look<Block>();
    }
    const PageListSummary summary = Summarise<Block>(t_.pages);
    bool ok = RanksMatch(summary);
    if (ok && leads()) {
      const bool in_range = *t_.request >= 0 && !summary.out_of_range;
      const Status status =
          Block::All(sides[t_.side] != kLost) ? decide(in_range, summary.listed, sides) : kBroken;
      Block::Sync();
      if (Block::Thread() == 0 && status != kOk) *t_.work = {status};
      Block::Sync();
      for (int peer = 1; peer < exchange_.size(); peer++) CopyWork(*t_.work, Inbox(peer));
      SignalOthers();
    } else if (ok && (ok = AwaitLeader())) {
      CopyWork(Inbox(exchange_.rank()), *t_.work);
    }
    if (Block::Thread() != 0) return;
    if (!ok) *t_.work = {kBroken};
    Finish(t_.work->status);
  }

  // 4. Every rank tells rank 0 that its moves have finished.
  // 5. Rank 0 runs `record` under the lock.
  // 6. It tells the others, so that no rank reports a call before the other side can see it.
  template <class Record>
  JX_DEVICE void Close(Record record) {
    if (leads()) {
      ForEachOther([&](int peer) { exchange_.Await(peer, peer); });
    } else if (Block::Thread() == 0) {
      exchange_.Signal(0, exchange_.rank());
    }
    const bool ok = exchange_.Agree();
    uint32_t status = kBroken;
    if (ok && leads()) {
      status = Locked<Block>(t_, [&] { return record(), kOk; });
      ForEachOther([&](int peer) { exchange_.Post(peer, 0, {status}); });
    } else if (ok && Block::Thread() == 0) {
      status = Min<uint32_t>(exchange_.Take(0, 0).words[0], kBroken);
    }
    if (Block::Thread() == 0) Finish(Status(status));
  }

 private:
  JX_DEVICE bool leads() const { return exchange_.rank() == 0; }

  // For one thread. A side that has failed tells the other, which would wait for it or send to it
  // for ever. A failed group still has its memory, unlike a closed one.
  JX_DEVICE void Finish(Status status) {
    *t_.status = status;
    if (status != kBroken || Block::Load(&t_.peers.control->state) != t_.peers.generation + 1) {
      return;
    }
    t_.board->MarkLost<Block>(t_.side);
  }

  template <class Body>
  JX_DEVICE void ForEachOther(Body body) {
    ForEach<Block>(1, exchange_.size(), body);
  }

  JX_DEVICE bool RanksMatch(const PageListSummary& summary) {
    const uint32_t request = *t_.request;
    const Vector own =
        Postable({request >> 1, request & 1, summary.checksum[0], summary.checksum[1]});
    if (!leads() && Block::Thread() == 0) exchange_.Post(0, exchange_.rank(), own);
    if (!exchange_.Agree()) return false;
    if (!leads()) return true;
    int32_t differs = 0;
    ForEachOther([&](int peer) {
      const Vector theirs = exchange_.Take(peer, peer);
      for (int i = 0; i < 4; i++) {
        if (exchange_.ok() && theirs.words[i] != own.words[i]) differs = peer;
      }
    });
    differs = Largest<Block>(differs);
    if (differs && Block::Thread() == 0) FailWith(differs);
    return exchange_.Agree();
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
    return exchange_.Agree();
  }

  JX_DEVICE Work& Inbox(int rank) const { return *reinterpret_cast<Work*>(exchange_.Bulk(rank)); }

  static JX_DEVICE void CopyWork(const Work& from, Work& to) {
    if (Block::Thread() == 0) to = from;
    ForEach<Block>(0, from.count, [&](int32_t i) { to.pieces()[i] = from.pieces()[i]; });
  }

  const Transfer& t_;
  Exchange<Block> exchange_;
};

}  // namespace jx::kv
