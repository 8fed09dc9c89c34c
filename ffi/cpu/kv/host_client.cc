#include "cpu/kv/host_client.h"

#include <algorithm>

#include "core/kv/evict.h"
#include "cpu/kv/block.h"

namespace jx::cpu {

using kv::Directory, kv::Ledger, kv::Slot, kv::State;

namespace {

bool IsReadyAt(const Directory& directory, uint64_t age, int32_t slot) {
  return directory.slots()[slot].stamp == Slot::Stamp(age, State::kReady);
}

}  // namespace

HostClient::HostClient(HostQueue queue, int side)
    : queue_(queue),
      client_{queue.View(),  reinterpret_cast<kv::StatusPage*>(queue.status_page->address()),
              queue.queue,   side == kv::kTarget ? queue.sources : 0,
              queue.sources, uint64_t(Min(queue.timeout * 1e9, 1e18)),
              &waited_at_} {
  if (!queue.directory->on_host() || !queue.status_page->on_host()) {
    throw std::invalid_argument("that is no directory in host memory");
  }
}

template <class Body>
void HostClient::WithLock(Body body) {
  auto shown = [&] { return body(client_.directory, kv::LedgerOf<KvBlock>()), true; };
  if (!kv::Lock<KvBlock>().Run(client_, shown))
    throw std::runtime_error("a rank has kept the lock");
}

uint64_t HostClient::changes() const { return KvBlock::Load(&client_.directory.header->changes); }

std::tuple<std::vector<HostClient::Request>, std::vector<uint64_t>, HostClient::Numbers>
HostClient::Survey() {
  std::map<uint64_t, Request> found;
  std::vector<uint64_t> gone;
  Numbers evicted;
  WithLock([&](const Directory& directory, const Ledger& ledger) {
    std::erase_if(ready_, [&](const auto& entry) {
      if (IsReadyAt(directory, entry.first, entry.second)) return false;
      gone.push_back(entry.first);
      return true;
    });
    const kv::Arrivals& table = directory.arrivals;
    directory.ForEachUsed<KvBlock>([&](int32_t index, const Slot& slot) {
      if (!table.ages[index] || slot.state() != State::kReady) return;
      if (!ready_.emplace(slot.age(), index).second) return;
      const uint64_t* record = table.RecordOf(index);
      found[slot.age()] = {slot.age(), Numbers(record, record + table.fields()), {}, {}};
    });
    directory.ForEachUsed<KvBlock>([&](int32_t index, const Slot& slot) {
      const auto request = slot.state() == State::kReady ? found.find(slot.age()) : found.end();
      if (request == found.end()) return;
      auto& [age, record, slots, positions] = request->second;
      slots.push_back(index);
      positions.push_back(slot.position);
    });
    const kv::Ring ring = directory.evicted();
    const uint64_t news = Min<uint64_t>(ledger.evictions - evictions_seen_, ring.size);
    for (uint64_t number = ledger.evictions - news; number < ledger.evictions; number++) {
      if (ring.At(number)) evicted.push_back(ring.At(number) - 1);
    }
    evictions_seen_ = ledger.evictions;
  });
  std::vector<Request> requests;
  for (auto& entry : found) requests.push_back(std::move(entry.second));
  return {requests, gone, evicted};
}

bool HostClient::IsReady(uint64_t age) {
  bool is_ready = false;
  WithLock([&](const Directory& directory, const Ledger&) {
    is_ready = ready_.contains(age) && IsReadyAt(directory, age, ready_[age]);
  });
  return is_ready;
}

HostClient::Numbers HostClient::Reserve(uint64_t age, int32_t request, const Numbers& positions) {
  if (request < 0 || positions.empty() || std::ranges::min(positions) < kv::kSkipped) {
    throw std::invalid_argument("that is no request");
  }
  Numbers slots;
  WithLock([&](const Directory& directory, Ledger& ledger) {
    if (size_t(kv::FreeRoom<KvBlock>(directory).device) < positions.size()) return;
    ledger.ages = Max(ledger.ages, age);
    ledger.requests++;
    int32_t tally = 0;
    directory.Take<KvBlock>(kv::kDevice, positions.size(), tally, [&](int32_t i, int32_t index) {
      slots.push_back(index);
      return Slot{request, positions[i], Slot::Stamp(age, State::kWriting)};
    });
  });
  return slots;
}

void HostClient::Publish(uint64_t age, const Numbers& record) {
  if (!record.empty() && record.size() != size_t(client_.directory.arrivals.fields())) {
    throw std::invalid_argument("that is no record of this link");
  }
  WithLock([&](const Directory& directory, Ledger& ledger) {
    const uint64_t pages_sent = ledger.pages_sent;
    directory.Publish<KvBlock>(age, 1, [&](int32_t index, const Slot&) { ready_[age] = index; });
    if (record.empty()) ledger.pages_sent = pages_sent;
    for (size_t field = 0; field < record.size() && ready_.contains(age); field++) {
      directory.arrivals.Write<KvBlock>(ready_[age], age, field, record[field]);
    }
  });
}

void HostClient::Unlist(uint64_t age) {
  WithLock([&](const Directory& directory, Ledger&) {
    if (!ready_.contains(age) || !IsReadyAt(directory, age, ready_[age])) return;
    directory.arrivals.Erase<KvBlock>(ready_[age]);
  });
}

void HostClient::Free(uint64_t age) {
  // In the source's job, a slot that is being written is a kernel's.
  const State own = client_.index == client_.sources ? State::kReady : State::kWriting;
  ready_.erase(age);
  WithLock([&](const Directory& directory, Ledger& ledger) {
    bool found = false;
    directory.Sweep<KvBlock>([&](int32_t, const Slot& slot) {
      const bool goes = slot.age() == age && (slot.state() == State::kReady || slot.state() == own);
      found |= goes;
      return goes ? State::kFree : slot.state();
    });
    ledger.requests -= found;
  });
}

void HostClient::SetEvicted(int32_t request, bool is_evicted) {
  WithLock([&](const Directory& directory, Ledger& ledger) {
    directory.evicted().Visit<KvBlock>(ledger.evictions, [&](int32_t id) { return id == request; });
    if (!is_evicted) return;
    directory.evicted().Record(ledger.evictions++, request);
    directory.Announce<KvBlock>();
  });
}

bool HostClient::Forget(int32_t request, bool cancels) {
  bool dropped = false;
  WithLock([&](const Directory& directory, Ledger&) {
    dropped = directory.Forget<KvBlock>(request, cancels);
  });
  return dropped;
}

}  // namespace jx::cpu
