// The slow path of every wait: deadlines, disagreement, and telling everyone about a failure.
// Noticing is small enough to sit inside a hot kernel. Explaining waits until its registers are
// free.
#pragma once

#include "core/block.h"
#include "core/layout.h"

namespace jx {

// Shows the host that this rank is in a long wait.
template <BlockLike Block>
JX_DEVICE void ShowWaiting(const Peers& peers) {
  Block::Store(&peers.mailbox->waited_at, Block::Now());
}

// That, and whether the host wants the wait ended.
template <BlockLike Block>
JX_DEVICE bool IsStopped(const Peers& peers) {
  ShowWaiting<Block>(peers);
  return Block::Load(&peers.mailbox->stop) != 0;
}

// Whether there is a reason to stop waiting. `look` counts from 1, and `since` is when the wait
// began. A look reads one peer's handshake, and only one in kMaxRanks goes as far as the host.
template <BlockLike Block>
JX_DEVICE bool ShouldGiveUp(const Peers& peers, uint32_t epoch, uint32_t look, uint64_t since) {
  if (Block::Load(&peers.control->state) != peers.generation) return true;
  if (Block::Load(&peers.header()->alarm) || Block::Now() > since + peers.timeout_ns) return true;
  const int peer = look % kMaxRanks;
  if (peer == 0 && IsStopped<Block>(peers)) return true;
  const uint64_t handshake = Block::Load(&peers.header()->handshakes[epoch % 2][peer]);
  return IsFrom(epoch, handshake) && handshake != Handshake(epoch, peers.call) && CallOf(handshake);
}

// Marks this rank failed, which ends its waits and keeps it from ever sending again. True for the
// first caller only, who must then call `Report`.
template <BlockLike Block>
JX_DEVICE bool GiveUp(const Peers& peers) {
  return Block::CompareAndSwap(&peers.control->state, peers.generation, peers.generation + 1);
}

template <BlockLike Block>
JX_DEVICE Failure Diagnose(const Peers& peers, uint32_t epoch, int awaited) {
  const Header* header = peers.header();
  if (uint32_t alarm = Block::LoadAcquire(&header->alarm)) return header->failures[alarm - 1];
  if (uint32_t stop = Block::Load(&peers.mailbox->stop)) {
    return {Cause::kLost, int16_t(peers.rank), int16_t(stop - 1), peers.call, 0};
  }
  Failure failure{Cause::kTimeout, int16_t(peers.rank), int16_t(awaited), peers.call, 0};
  JX_NO_UNROLL
  for (int peer = 0; peer < peers.size; peer++) {
    if (peer == peers.rank) continue;
    const uint64_t handshake = Block::Load(&header->handshakes[epoch % 2][peer]);
    if (IsFrom(epoch, handshake)) {
      if (handshake == Handshake(epoch, peers.call)) continue;
      return {Cause::kMismatch, failure.rank, int16_t(peer), peers.call, CallOf(handshake)};
    }
    // A rank that never came is to blame, rather than one that is held up by it. One that is stuck
    // may only be slow, so a later rank's handshake overrules it.
    if (failure.cause == Cause::kMismatch) continue;
    failure.peer = peer;
    const uint64_t stuck = Block::Load(&header->stuck[peer]);
    if (IsFrom(epoch, stuck) && CallOf(stuck) != 0) {
      failure.cause = Cause::kMismatch;
      failure.peer_call = CallOf(stuck);
    }
  }
  return failure;
}

// Tells the host and every peer.
template <BlockLike Block>
JX_DEVICE void Publish(const Peers& peers, const Failure& failure) {
  Failure* report = &peers.mailbox->failure;
  report->rank = failure.rank;
  report->peer = failure.peer;
  report->call = failure.call;
  report->peer_call = failure.peer_call;
  Block::StoreRelease(reinterpret_cast<uint32_t*>(&report->cause), uint32_t(failure.cause));
  JX_NO_UNROLL
  for (int peer = 0; peer < peers.size; peer++) {
    peers.header(peer)->failures[peers.rank] = failure;
    Block::StoreRelease(&peers.header(peer)->alarm, uint32_t(peers.rank + 1));
  }
}

template <BlockLike Block>
JX_COLD void Report(const Peers& peers, uint32_t epoch, int awaited) {
  Publish<Block>(peers, Diagnose<Block>(peers, epoch, awaited));
}

}  // namespace jx
