// The exchange of one vector, in three steps that a kernel may batch as it likes:
// `Send`, in two-shot `Add`, and `Complete`. Only the last two wait.
#pragma once

#include "core/all_reduce/slot_map.h"
#include "core/exchange.h"
#include "core/number.h"

namespace jx::all_reduce {

// `Config` is a `StaticConfig` or a `DynamicConfig`.
template <NumberLike T, BlockLike Block, class Config>
struct Shots {
  Exchange<Block>& exchange;
  const SlotMap& slot_map;

  JX_DEVICE int size() const { return Config::kStatic ? Config::kRanks : exchange.size(); }
  JX_DEVICE bool two_shot() const { return Config::kStatic ? Config::kTwoShot : slot_map.two_shot; }

  JX_DEVICE Place PlaceOf(int row, int vector) const {
    const uint32_t index = row * slot_map.row_slots + vector, chunk = index / kChunk;
    uint32_t turn = chunk;
    if (two_shot())
      turn = Config::kStatic ? chunk / size() : uint64_t(chunk) * slot_map.reciprocal >> 32;
    return {turn * PartsPerChunk(size()) * kChunk + index % kChunk, slot_map.sums + index,
            int(chunk - turn * size())};
  }

  // Whether this rank adds the vector up, and so must keep its own partial sum.
  JX_DEVICE bool Adds(const Place& place) const {
    return !two_shot() || place.owner == exchange.rank();
  }

  JX_DEVICE int ChunksUntilOwn(const Place& place) const {
    return Wrap(exchange.rank() + size() - place.owner);
  }

  // Here and below, `part` has been sanitized, so that all ranks add the same bits.
  JX_DEVICE void Send(const Place& place, const Vector& part) {
    auto send = [&](int peer) { SendTo(peer, place, part); };
    if (!two_shot()) return ForEachPeer(send);
    if (!Adds(place)) send(place.owner);
  }

  JX_DEVICE void SendTo(int peer, const Place& place, const Vector& part) {
    exchange.Send(peer, PartSlot(place, exchange.rank()), part);
  }

  // One-shot: what one peer sent, wherever `holds(i)`, for vectors that are i chunks on from
  // `place`. After a failure they are NaN.
  template <int N, class Holds>
  JX_DEVICE void ReceiveFrom(int peer, const Place& place, Vector (&values)[N], Holds holds) {
    ReceiveOrNaN(values, peer, PartSlot(place, peer), PartsPerChunk(size()) * kChunk, holds);
  }

  // The same for one vector from every peer, by rank, where there are more than two.
  template <int N>
  JX_DEVICE void ReceiveFromAll(const Place& place, Vector (&values)[N]) {
    static_assert(N == Config::kRanks && N > 2);
    ReceiveOrNaN(values, After(1), place.parts, kChunk,
                 [&](int i) { return i != exchange.rank(); });
  }

  // The rank that is `step` after this one, for a step of at most W.
  JX_DEVICE int After(int step) const { return Wrap(exchange.rank() + step); }

  // Two-shot, where `Adds`: adds up and sends the sum to the others.
  JX_DEVICE Vector Add(const Place& place, const Vector& part) {
    const Vector sum = Sanitize(Total(place, part));
    ForEachPeer([&](int peer) { exchange.Send(peer, place.sum, sum); });
    return sum;
  }

  // Turns `values[i]` into the sum wherever `holds(i)`, for vectors that are i chunks on from
  // `place`. In one-shot they come as this rank's partial sums. In two-shot those that it adds come
  // as sums. The others come as anything sanitized.
  // After a failure the sums are anything.
  template <int N, class Holds>
  JX_DEVICE void Complete(const Place& place, Vector (&values)[N], Holds holds) {
    const int rank = exchange.rank();
    if (two_shot()) {
      const int awaited = Adds(place) ? Wrap(rank + 1) : place.owner;
      // Two-shot has at least two ranks, so four chunks have at most two that are this rank's.
      static_assert(N <= 4);
      const int own = ChunksUntilOwn(place);
      exchange.ReceiveAll(values, awaited, place.sum, kChunk,
                          [&](int i) { return holds(i) && i != own && i != own + size(); });
    } else if (OneRoom()) {
      Vector others[N] = {};
      exchange.ReceiveAll(others, 1 - rank, place.parts, kChunk, holds);
      JX_UNROLL
      for (int i = 0; i < N; i++) values[i] = Plus<T>(values[i], others[i]);
    } else {
      JX_UNROLL
      for (int i = 0; i < N; i++) {
        if (holds(i)) values[i] = Total({place.parts + i * size() * kChunk}, values[i]);
      }
    }
  }

 private:
  // How many partial sums are in flight at once.
  static constexpr int kBatch = Config::kStatic ? Config::kRanks : 4;

  JX_DEVICE bool OneRoom() const { return size() == 2; }

  JX_DEVICE size_t PartSlot(const Place& place, int sender) const {
    return size_t(place.parts) + (OneRoom() ? 0 : sender * kChunk);
  }

  JX_DEVICE int Wrap(int rank) const { return rank < size() ? rank : rank - size(); }

  template <int N, class Wanted>
  JX_DEVICE void ReceiveOrNaN(Vector (&values)[N], int sender, size_t slot, int stride,
                              Wanted wanted) {
    JX_UNROLL
    for (Vector& value : values) value = {};
    if (exchange.ReceiveAll(values, sender, slot, stride, wanted)) return;
    JX_UNROLL
    for (Vector& value : values) value = SentinelVector();
  }

  // In rank order, rounded once.
  JX_DEVICE Vector Total(const Place& place, const Vector& part) {
    const int rank = exchange.rank();
    Floats<T> total;
    JX_UNROLL
    for (float& value : total.values) value = -0.0f;
    JX_NO_UNROLL
    for (int first = 0; first < size(); first += kBatch) {
      Vector parts[kBatch];
      JX_UNROLL
      for (Vector& each : parts) each = part;
      exchange.ReceiveAll(parts, first + (first == rank && first + 1 < size()),
                          PartSlot(place, first), OneRoom() ? 0 : kChunk,
                          [&](int i) { return first + i < size() && first + i != rank; });
      JX_UNROLL
      for (int i = 0; i < kBatch; i++) {
        if (first + i < size()) total = total + Unpack<T>(parts[i]);
      }
    }
    return Pack(total);
  }

  // Each rank starts with a different one, so that they do not all write to one peer at once.
  template <class Body>
  JX_DEVICE void ForEachPeer(Body body) {
    if constexpr (Config::kStatic) {
      JX_UNROLL
      for (int step = 1; step < Config::kRanks; step++) body(exchange.rank() ^ step);
    } else {
      JX_NO_UNROLL
      for (int peer = exchange.rank() + 1; peer < exchange.rank() + size(); peer++)
        body(Wrap(peer));
    }
  }
};

}  // namespace jx::all_reduce
