// The lock on a link's directory, between the first rank of each side.
//
// Each raises its flag, fences, and looks at the other's. If both are up, the target backs off. It
// takes no atomic operation, which peers over PCIe do not have. Nobody holds it across a copy, a
// wait or the end of a kernel.
#pragma once

#include "core/kv/arguments.h"
#include "core/watchdog.h"

namespace jx::kv {

// However short a link's timeout, a holder that the system has paused is not yet lost.
inline constexpr uint64_t kLockGraceNs = 250'000'000;

// A wait for the other side. It is false at the deadline, or once `is_futile(presences)`.
template <KvBlockLike Block, class Ready, class Futile>
JX_DEVICE bool WaitUntil(const Transfer& t, uint64_t deadline, Ready ready, Futile is_futile) {
  JX_NO_UNROLL
  for (uint32_t spins = 1; !ready(); spins++) {
    if (Block::Spin(spins)) continue;
    ShowWaiting<Block>(t.peers);
    if (Block::Now() > deadline || is_futile(t.board->Look<Block>())) return ready();
  }
  return true;
}

// For one thread. A side that keeps the lock past the deadline is lost, and the lock with it.
template <KvBlockLike Block>
JX_DEVICE bool TakeLock(const Transfer& t) {
  uint32_t* wants_lock = t.directory.header->wants_lock;
  const End other = End(1 - t.side);
  auto is_free = [&] { return !Block::LoadAcquire(&wants_lock[other]); };
  auto is_lost = [&](Presences sides) { return sides[other] == kLost; };
  JX_NO_UNROLL
  while (true) {
    Block::Store(&wants_lock[t.side], 1u);
    Block::Fence();
    if (is_free()) return true;
    if (t.side == kTarget) Block::StoreRelease(&wants_lock[t.side], 0u);
    if (!WaitUntil<Block>(t, Block::Now() + t.timeout_ns + kLockGraceNs, is_free, is_lost)) break;
    if (t.side == kSource) return true;
  }
  t.board->MarkLost<Block>(other);
  Block::StoreRelease(&wants_lock[t.side], 0u);
  return false;
}

// Runs `body`, which gives every thread the same status, with the whole block under the lock. The
// hosts are then shown the counts if `shows(status)`.
template <KvBlockLike Block, class Body, class Shows>
JX_DEVICE Status Locked(const Transfer& t, Body body, Shows shows) {
  const bool first = Block::Thread() == 0;
  if (!Block::All(!first || TakeLock<Block>(t))) return kBroken;
  const Status status = body();
  Block::Sync();
  if (!first) return status;
  if (shows(status)) t.board->Show<Block>(*t.directory.header);
  Block::StoreRelease(&t.directory.header->wants_lock[t.side], 0u);
  return status;
}

template <KvBlockLike Block, class Body>
JX_DEVICE Status Locked(const Transfer& t, Body body) {
  return Locked<Block>(t, body, [](Status) { return true; });
}

}  // namespace jx::kv
