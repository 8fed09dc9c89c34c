// The lock on a queue's directory, among the first rank of each source replica and of the target's.
//
// Each raises its flag, fences, and looks at the others'. Of two whose flags are up, the later in
// that order backs off. It takes no atomic operation, which peers over PCIe do not have. Nobody
// holds it across a copy, a wait that may be long, or the end of a kernel.
#pragma once

#include "core/kv/directory.h"

namespace jx::kv {

// However short a link's timeout, a holder that the system has paused is not yet lost.
inline constexpr uint64_t kLockGraceNs = 250'000'000;

// One user of one queue.
struct LockClient {
  Directory directory;
  StatusPage* status_page;
  int32_t queue;
  int32_t index;    // A source replica's number, or `sources` for the target.
  int32_t sources;  // How many replicas the source has.
  uint64_t timeout_ns;
  uint64_t* waited_at;  // Where it shows the host that it is in a long wait.
};

// A wait for another client. It is false at the deadline, or once `is_futile(presences)`.
template <KvBlockLike Block, class Ready, class Futile>
JX_DEVICE bool WaitUntil(const LockClient& client, uint64_t deadline, Ready ready,
                         Futile is_futile) {
  JX_NO_UNROLL
  for (uint32_t spins = 1; !ready(); spins++) {
    if (Block::Spin(spins)) continue;
    Block::Store(client.waited_at, Block::Now());
    if (Block::Now() > deadline || is_futile(client.status_page->Look<Block>())) return ready();
  }
  return true;
}

// For one thread. A side that keeps the lock past the deadline is lost, and the lock with it.
template <KvBlockLike Block>
JX_DEVICE bool TakeLock(const LockClient& client) {
  uint32_t* wants_lock = client.directory.header->wants_lock;
  auto lower = [&] { Block::StoreRelease(&wants_lock[client.index], 0u); };
  auto raise = [&] {
    Block::Store(&wants_lock[client.index], 1u);
    Block::Fence();
  };
  raise();
  JX_NO_UNROLL
  for (int other = 0; other <= client.sources; other++) {
    auto is_free = [&] { return !Block::LoadAcquire(&wants_lock[other]); };
    if (other == client.index || is_free()) continue;
    const End side = other < client.sources ? kSource : kTarget;
    auto is_lost = [&](Presences sides) { return sides[side] == kLost; };
    const bool backs_off = other < client.index;
    if (backs_off) lower();
    const uint64_t deadline = Block::Now() + client.timeout_ns + kLockGraceNs;
    if (!WaitUntil<Block>(client, deadline, is_free, is_lost)) {
      client.status_page->MarkLost<Block>(side);
      lower();
      return false;
    }
    if (!backs_off) continue;
    raise();
    other = -1;
  }
  return true;
}

// A block's hold of one queue's lock at a time. Taking and releasing each cost a fence, so the
// holder chooses moments for them when it has to wait or fence in any case.
template <KvBlockLike Block>
class Lock {
 public:
  Lock() = default;
  Lock(const Lock&) = delete;
  JX_DEVICE ~Lock() { Release(); }

  // False if the lock is lost. A barrier, unless the block has this lock already.
  JX_DEVICE bool Take(const LockClient& client) {
    Directory::Header& header = *client.directory.header;
    uint32_t* flag = &header.wants_lock[client.index];
    if (flag == flag_) return true;
    Release();
    const bool first = Block::Thread() == 0, held = !first || TakeLock<Block>(client);
    if (first && held) LedgerOf<Block>() = header.ledger;
    if (Block::All(held)) flag_ = flag;
    return flag_;
  }

  // Runs `body` with the whole block under the lock, and keeps the lock, or gives false. If `body`
  // returns true, the hosts are then shown the counts. A barrier.
  template <class Body>
  JX_DEVICE bool Run(const LockClient& client, Body body) {
    if (!Take(client)) return false;
    const bool shows = body();
    Block::Sync();
    if (Block::Thread() != 0) return true;
    const Ledger& ledger = LedgerOf<Block>();
    client.directory.header->ledger = ledger;
    if (shows) client.status_page->Show<Block>(client.queue, ledger);
    return true;
  }

  JX_DEVICE void Release() {
    if (flag_ && Block::Thread() == 0) Block::StoreRelease(flag_, 0u);
    flag_ = nullptr;
  }

 private:
  uint32_t* flag_ = nullptr;  // The one that is up.
};

}  // namespace jx::kv
