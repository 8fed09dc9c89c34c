// One-shot and two-shot through the bulk region, for a launch's rows as one run of words. Between
// cores, emptying a slot costs as much as filling it, so each message has a flag instead.
//
// A rank's bank has a room for each rank's partial sum, and in two-shot after those one for each
// rank's sum. A room's flag is the slot of the same number.
#pragma once

#include "core/all_reduce/arguments.h"
#include "core/exchange.h"
#include "cpu/block.h"

namespace jx::cpu {

template <NumberLike T>
class BulkSum {
 public:
  BulkSum(Exchange<Block>& exchange, const all_reduce::Arguments& a, size_t bytes)
      : exchange_(exchange),
        a_(a),
        two_shot_(a.slot_map.two_shot ||
                  (exchange.size() > 2 && !a.shard_bytes && bytes > kMostInOneShot)),
        bytes_(bytes),
        room_(RoundUp(two_shot_ ? CeilDiv(bytes, exchange.size()) : bytes, kLineBytes)) {}

  void Run() {
    const int rank = exchange_.rank(), size = exchange_.size();
    ForEachPeer([&](int peer) {
      Send(peer, rank, a_.x + (peer - rank) * a_.shard_bytes + Start(peer), Length(peer));
    });
    ForEachPeer([&](int peer) { exchange_.Await(peer, peer); });
    if (!exchange_.ok()) return;
    for (size_t at = 0; at < Length(rank); at += kBatchBytes) {
      Add(at, Min(kBatchBytes, Length(rank) - at) / sizeof(AnyWord));
    }
    if (!two_shot_) return;
    ForEachPeer([&](int peer) { Send(peer, size + rank, a_.sum + Start(rank), Length(rank)); });
    ForEachPeer([&](int peer) {
      if (!exchange_.Await(size + peer, peer)) return;
      memcpy(a_.sum + Start(peer), Room(rank, size + peer), Length(peer));
    });
  }

 private:
  using AnyWord [[gnu::aligned(1)]] = uint32_t;
  static constexpr size_t kLineBytes = 64, kBatchBytes = 1024;
  static constexpr size_t kMostInOneShot = 64 << 10;  // A copy costs far more here than on NVLink.

  // Of the bytes that a rank adds up.
  size_t Start(int rank) const { return two_shot_ ? Min(rank * room_, bytes_) : 0; }
  size_t Length(int rank) const { return Min(room_, bytes_ - Start(rank)); }

  std::byte* Room(int rank, int number) const { return exchange_.Bulk(rank) + number * room_; }

  template <class Body>
  void ForEachPeer(Body body) {
    for (int step = 1; step < exchange_.size(); step++) {
      body((exchange_.rank() + step) % exchange_.size());
    }
  }

  void Send(int peer, int room, const std::byte* from, size_t bytes) {
    if (exchange_.ok()) memcpy(Room(peer, room), from, bytes);
    exchange_.Signal(peer, room);
  }

  // In rank order, rounded once. A word's elements are kept apart, so that none changes its lane.
  void Add(size_t at, int words) {
    const int rank = exchange_.rank();
    auto part_of = [&](int sender) {
      const std::byte* start = sender == rank ? a_.x + Start(rank) : Room(rank, sender);
      return [part = reinterpret_cast<const AnyWord*>(start + at)](int i, int j) {
        return T::Widen(part[i] >> 16 * j);
      };
    };
    auto store = [sum = reinterpret_cast<AnyWord*>(a_.sum + Start(rank) + at), words](auto total) {
      for (int i = 0; i < words; i++) {
        const float word[] = {total(i, 0), total(i, T::kPerWord - 1)};
        sum[i] = T::Narrow(word);
      }
    };
    if (exchange_.size() == 2) {
      return store([a = part_of(0), b = part_of(1)](int i, int j) { return a(i, j) + b(i, j); });
    }
    float totals[T::kPerWord][kBatchBytes / sizeof(AnyWord)];
    for (int sender = 0; sender < exchange_.size(); sender++) {
      const auto term = part_of(sender);
      for (int i = 0; i < words; i++) {
        for (int j = 0; j < T::kPerWord; j++) {
          totals[j][i] = sender ? totals[j][i] + term(i, j) : term(i, j);
        }
      }
    }
    store([&](int i, int j) { return totals[j][i]; });
  }

  Exchange<Block>& exchange_;
  const all_reduce::Arguments& a_;
  const bool two_shot_;
  const size_t bytes_, room_;
};

}  // namespace jx::cpu
