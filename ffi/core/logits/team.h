// The blocks that work on one row, and any number of rounds of messages among them.
//
// They are the same neighbouring blocks on each rank. After a statistics pass only a lone rank
// with few rows has more than one, and they repeat each other's work but share long passes.
//
// A block's inbox is two halves of the Lamport buffer, filled in turn. In a round, every member
//  1. fences, if the round does not fit in this half, and moves to the other;
//  2. sends a message of the same length to every other member;
//  3. receives, and so clears, every message sent to it, and meets its own threads in
//  `AwaitHandshake`.
// A member comes back to a half only after hearing from all in the other one. What it heard was
// sent after the sender's fence, which follows the sender's clearing of the first half.
// docs/internals/protocols.md has the memory-ordering argument.
#pragma once

#include "core/exchange.h"
#include "core/logits/block.h"

namespace jx::logits {

// The most vectors in a message of an op. `to_blocks` is 0 if the op has one block a row.
struct Longest {
  int to_ranks, to_blocks;
};

struct Teams {
  int rows;
  int blocks;
  int blocks_per_row;  // A team's blocks on one rank.
  uint32_t half;       // Slots in half an inbox.

  // `resident` blocks fit on the device at once, and `idle` have an SM to themselves.
  static Teams Plan(int rows, Longest longest, const Peers& peers, int resident, int idle) {
    const size_t slots = peers.layout.slots();
    int blocks_per_row =
        peers.size > 1 || !longest.to_blocks ? 1 : Max(1, Min(kMaxRanks, idle / Max(rows, 1)));
    while (blocks_per_row > 1 &&
           size_t(2) * rows * blocks_per_row * blocks_per_row * longest.to_blocks > slots)
      blocks_per_row--;
    const int inboxes = peers.size > 1 ? slots / (2 * peers.size * longest.to_ranks) : resident;
    const int blocks = Max(1, Min(rows, Min(resident, inboxes))) * blocks_per_row;
    return {rows, blocks, blocks_per_row, uint32_t(slots / blocks / 2)};
  }
};

template <LogitsBlockLike Block>
class Team {
 public:
  JX_DEVICE Team(const Peers& peers, const Teams& teams)
      : exchange_(peers), teams_(teams), block_in_row_(Block::Index() % teams.blocks_per_row) {}

  JX_DEVICE int ranks() const { return exchange_.size(); }
  JX_DEVICE int blocks_per_row() const { return teams_.blocks_per_row; }
  JX_DEVICE int block_in_row() const { return block_in_row_; }
  JX_DEVICE int members() const { return ranks() * blocks_per_row(); }
  JX_DEVICE int me() const { return exchange_.rank() * blocks_per_row() + block_in_row_; }

  // The same on all threads of the block between `AwaitHandshake` and the next `Receive`.
  JX_DEVICE bool ok() const { return exchange_.ok(); }
  JX_DEVICE bool AwaitHandshake() { return exchange_.AwaitHandshake(); }

  // Starts a round. `message(i)` gives each of its `length` vectors. A message of one or two is
  // made by the first warp alone.
  template <class Message>
  JX_DEVICE void Send(int length, Message message) {
    StartRound(length);
    JX_NO_UNROLL
    for (int at = Block::Thread(); at < members() * length; at += Block::Threads()) {
      const int member = at / length, i = at % length;
      if (member == me()) continue;
      const int rank = RankOf(member);
      exchange_.Send(rank, Slot(BlockOf(member, rank), me(), i), message(i));
    }
  }

  JX_DEVICE Vector Receive(int member, int i) {
    return exchange_.Receive(Slot(Block::Index(), member, i), RankOf(member));
  }

  // A whole round: the first warp's `value`, of one or two vectors, goes to every member's
  // `all[me()]`, in shared memory.
  template <class T>
  JX_DEVICE void Gather(const T& value, T* all) {
    constexpr int kLength = sizeof(T) / sizeof(Vector);
    struct Parts {
      Vector of[kLength];
    };
    const Parts parts = BitCast<Parts>(value);
    const Vector first = parts.of[0], last = parts.of[kLength - 1];
    auto part = [&](int i) { return Sanitize(i ? last : first); };
    Send(kLength, part);
    JX_NO_UNROLL
    for (int at = Block::Thread(); at < members() * kLength; at += Block::Threads()) {
      const int member = at / kLength, i = at % kLength;
      reinterpret_cast<Vector*>(all)[at] = member == me() ? part(i) : Receive(member, i);
    }
    AwaitHandshake();
  }

  // The same for a block of one warp, in registers. Member `lane + i * kLanes` goes to `all[i]`.
  template <class T, int N>
  JX_DEVICE void GatherInWarp(const T& value, T (&all)[N]) {
    constexpr int kLength = sizeof(T) / sizeof(Vector);
    struct Parts {
      Vector of[kLength];
    } own = BitCast<Parts>(value);
    JX_UNROLL
    for (Vector& part : own.of) part = Sanitize(part);
    StartRound(kLength);
    auto is_other = [&](int member) { return member < members() && member != me(); };
    int ranks[N];
    for (int i = 0, member = Block::Lane(); i < N; i++, member += Block::kLanes) {
      ranks[i] = RankOf(member);
      if (!is_other(member)) continue;
      const size_t slot = Slot(BlockOf(member, ranks[i]), me(), 0);
      JX_UNROLL
      for (int at = 0; at < kLength; at++) exchange_.Send(ranks[i], slot + at, own.of[at]);
    }
    for (int i = 0, member = Block::Lane(); i < N; i++, member += Block::kLanes) {
      Parts received = own;
      exchange_.ReceiveAll(received.of, ranks[i], Slot(Block::Index(), member, 0), 1,
                           [&](int) { return is_other(member); });
      all[i] = BitCast<T>(received);
    }
    AwaitHandshake();
  }

 private:
  JX_DEVICE void StartRound(int length) {
    round_ += members() * length_;
    length_ = length;
    const uint32_t half_end = upper_ ? 2 * teams_.half : teams_.half;
    if (round_ + members() * length > half_end) {
      Block::Fence();
      Block::Sync();
      upper_ = !upper_;
      round_ = upper_ ? teams_.half : 0;
    }
  }

  JX_DEVICE int BlockOf(int member, int rank) const {
    return Block::Index() - block_in_row_ + member - rank * blocks_per_row();
  }
  JX_DEVICE int RankOf(int member) const {
    return ranks() == 1 ? 0 : blocks_per_row() == 1 ? member : uint32_t(member) / blocks_per_row();
  }
  JX_DEVICE size_t Slot(int block, int sender, int i) const {
    return size_t(block) * 2 * teams_.half + round_ + sender * length_ + i;
  }

  Exchange<Block> exchange_;
  const Teams& teams_;
  const int block_in_row_;
  uint32_t round_ = 0;  // The first slot of this round.
  int length_ = 0;
  bool upper_ = false;
};

}  // namespace jx::logits
