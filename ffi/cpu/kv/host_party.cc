#include "cpu/kv/host_party.h"

#include <algorithm>
#include <map>

#include "core/kv/evict.h"
#include "cpu/kv/block.h"

namespace jx::cpu {

using kv::Directory, kv::Ledger, kv::Slot, kv::State;

HostParty::HostParty(std::shared_ptr<Segment> directory, std::shared_ptr<Segment> board, int lane,
                     int capacity, int sources, double timeout)
    : directory_(directory),
      board_(board),
      party_{{reinterpret_cast<Directory::Header*>(directory->address()), {capacity, 0}},
             reinterpret_cast<kv::Board*>(board->address()),
             lane,
             sources,
             Max(sources, 1),
             uint64_t(Min(timeout * 1e9, 1e18)),
             &waited_at_} {
  if (!directory->on_host() || !board->on_host() ||
      directory->nbytes() < Directory::Bytes(capacity, 0)) {
    throw std::invalid_argument("that is no directory in host memory");
  }
}

template <class Body>
void HostParty::WithLock(Body body) {
  auto shown = [&] { return body(party_.directory, kv::LedgerOf<KvBlock>()), true; };
  if (!kv::Locked<KvBlock>(party_, shown)) throw std::runtime_error("a rank has kept the lock");
}

uint64_t HostParty::sends() const { return KvBlock::Load(&party_.directory.header->sends); }

std::pair<std::vector<std::pair<uint64_t, int32_t>>, HostParty::Numbers> HostParty::Survey() {
  std::map<uint64_t, int32_t> ready;
  Numbers evicted;
  WithLock([&](const Directory& directory, const Ledger& ledger) {
    directory.ForEachUsed<KvBlock>([&](int32_t, const Slot& slot) {
      if (slot.state() == State::kReady) ready[slot.age()] = slot.request;
    });
    const kv::Ring ring = directory.evicted();
    const uint64_t news = Min<uint64_t>(ledger.evictions - evictions_seen_, ring.size);
    for (uint64_t number = ledger.evictions - news; number < ledger.evictions; number++) {
      if (ring.At(number)) evicted.push_back(ring.At(number) - 1);
    }
    evictions_seen_ = ledger.evictions;
  });
  return {{ready.begin(), ready.end()}, evicted};
}

HostParty::Numbers HostParty::Positions(uint64_t age) {
  Numbers positions;
  WithLock([&](const Directory& directory, const Ledger&) {
    directory.ForEachUsed<KvBlock>([&](int32_t, const Slot& slot) {
      if (slot.stamp == Slot::Stamp(age, State::kReady)) positions.push_back(slot.position);
    });
  });
  return positions;
}

HostParty::Numbers HostParty::Claim(uint64_t age) {
  Numbers slots;
  WithLock([&](const Directory& directory, const Ledger&) {
    directory.Sweep<KvBlock>([&](int32_t index, const Slot& slot) {
      if (slot.stamp != Slot::Stamp(age, State::kReady)) return slot.state();
      slots.push_back(index);
      return State::kReading;
    });
  });
  return slots;
}

std::tuple<int32_t, uint64_t, HostParty::Numbers> HostParty::Reserve(int32_t request,
                                                                     const Numbers& positions,
                                                                     bool evicts) {
  if (request < 0 || positions.empty() || std::ranges::min(positions) < kv::kSkipped) {
    throw std::invalid_argument("that is no request");
  }
  Status status = kOk;
  uint64_t age = 0;
  Numbers slots;
  WithLock([&](const Directory& directory, Ledger& ledger) {
    auto room = [&] { return size_t(kv::FreeRoom<KvBlock>(directory).device); };
    size_t evictable = 0;
    directory.ForEachUsed<KvBlock>([&](int32_t, const Slot& slot) {
      if (slot.request == request) status = kDuplicate;
      evictable += evicts && slot.state() == State::kReady;
    });
    if (status == kOk && room() + evictable < positions.size()) status = kFull;
    if (status != kOk) return;
    while (room() < positions.size()) {
      kv::Evict<KvBlock>(directory, kv::Oldest<KvBlock>(directory).request);
    }
    directory.evicted().Visit<KvBlock>(ledger.evictions, [&](int32_t id) { return id == request; });
    age = ++ledger.ages;
    ledger.requests++;
    int32_t tally = 0;
    directory.Take<KvBlock>(kv::kDevice, positions.size(), tally, [&](int32_t i, int32_t index) {
      slots.push_back(index);
      return Slot{request, positions[i], Slot::Stamp(age, State::kWriting)};
    });
  });
  return {status, age, slots};
}

void HostParty::Publish(uint64_t age) {
  WithLock([&](const Directory& directory, Ledger&) { directory.Publish<KvBlock>(age, 1); });
}

void HostParty::SetEvicted(int32_t request, bool is_evicted) {
  WithLock([&](const Directory& directory, Ledger& ledger) {
    directory.evicted().Visit<KvBlock>(ledger.evictions, [&](int32_t id) { return id == request; });
    if (!is_evicted) return;
    directory.evicted().Record(ledger.evictions++, request);
    directory.Announce<KvBlock>();
  });
}

void HostParty::Free(uint64_t age) {
  const State held = party_.index == party_.sources ? State::kReading : State::kWriting;
  WithLock([&](const Directory& directory, Ledger& ledger) {
    bool was_counted = false;
    directory.Sweep<KvBlock>([&](int32_t, const Slot& slot) {
      const bool is_held = slot.stamp == Slot::Stamp(age, held);
      was_counted |= is_held;
      const bool is_dropped = slot.stamp == Slot::Stamp(age, State::kDropped);
      return is_held || is_dropped ? State::kFree : slot.state();
    });
    ledger.requests -= was_counted;
  });
}

bool HostParty::Drop(int32_t request, bool even_unfinished) {
  bool found = false;
  WithLock([&](const Directory& directory, Ledger&) {
    found = directory.Drop<KvBlock>(request, even_unfinished);
  });
  return found;
}

void HostParty::Cancel(int32_t request) {
  WithLock([&](const Directory& directory, Ledger&) { directory.Cancel<KvBlock>(request); });
}

}  // namespace jx::cpu
