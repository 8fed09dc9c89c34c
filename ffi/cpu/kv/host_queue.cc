#include "cpu/kv/host_queue.h"

#include <algorithm>
#include <map>

#include "cpu/kv/block.h"

namespace jx::cpu {

using kv::Arrivals, kv::StatusPage, kv::Directory, kv::Slot, kv::State;

namespace {

Records ReadRecords(const Arrivals& table, int32_t top) {
  std::vector<std::pair<uint64_t, int32_t>> found;
  for (int32_t slot = 0; slot < Min(top, table.slots); slot++) {
    if (const uint64_t age = KvBlock::Load(table.ages + slot)) found.emplace_back(age, slot);
  }
  std::ranges::sort(found);
  Records records;
  const size_t fields = table.fields();
  records.words.resize(found.size() * fields);
  for (const auto& [age, slot] : found) {
    int32_t* row = records.words.data() + records.ages.size() * fields;
    const uint64_t* record = table.RecordOf(slot);
    uint32_t other_tags = 0;
    for (size_t field = 0; field < fields; field++) {
      const uint64_t word = KvBlock::Load(record + field);
      other_tags |= (word >> 32) ^ age;
      row[field] = word;
    }
    if (other_tags) continue;
    records.ages.push_back(age);
    records.slots.push_back(slot);
  }
  records.words.resize(records.ages.size() * fields);
  return records;
}

}  // namespace

Directory HostQueue::View() const {
  return Directory::Of(reinterpret_cast<Directory::Header*>(directory->address()),
                       reinterpret_cast<StatusPage*>(status_page->address()), queue,
                       capacity.data(), metadata_size);
}

Records HostQueue::Pending() const {
  Arrivals table = View().arrivals;
  if (status_page->on_host()) {
    const StatusPage& shown = *reinterpret_cast<StatusPage*>(status_page->address());
    return ReadRecords(table, KvBlock::Load(&shown.counts[queue].top));
  }
  std::vector<uint64_t> copy(table.RecordOf(table.slots) - table.ages);
  Copy(*status_page, copy.data(), table.ages, copy.size() * sizeof(uint64_t));
  table.ages = copy.data();
  return ReadRecords(table, table.slots);
}

uint64_t HostQueue::SlotsScanned() const {
  uint64_t scanned;
  Copy(*directory, &scanned, &View().header->ledger.scanned, sizeof scanned);
  return scanned;
}

void HostQueue::Repair(bool keeps, bool target_is_live) const {
  TakeLock(target_is_live);
  const Directory view = View();
  std::vector<Slot> slots(view.arrivals.slots);
  kv::Ledger ledger;
  Copy(*directory, slots.data(), view.slots(), slots.size() * sizeof(Slot));
  Copy(*directory, &ledger, &view.header->ledger, sizeof ledger);

  // A request is whole if it has a record, and as many slots as the record says.
  struct Request {
    uint64_t age;
    int32_t record, missing;
  };
  std::map<int32_t, Request> requests;
  const Records records = keeps ? Pending() : Records{};
  for (size_t i = 0; i < records.ages.size(); i++) {
    const int32_t* row = &records.words[i * view.arrivals.fields()];
    requests[row[Arrivals::kRequest]] = {records.ages[i], records.slots[i], row[Arrivals::kSize]};
  }
  auto request_of = [&](const Slot& slot) -> Request* {
    const auto found = requests.find(slot.request);
    if (found == requests.end()) return nullptr;
    const bool is_ready = slot.stamp == Slot::Stamp(found->second.age, State::kReady);
    return is_ready || slot.state() == State::kReading ? &found->second : nullptr;
  };
  for (const Slot& slot : slots) {
    if (Request* request = request_of(slot)) request->missing--;
  }

  std::vector<uint64_t> ages(slots.size());
  ledger.requests = ledger.used[kv::kDevice] = ledger.used[kv::kHost] = ledger.top = 0;
  ledger.ages += kv::kMaxEntries;  // A holder that died may have used so many.
  for (size_t index = 0; index < slots.size(); index++) {
    Slot& slot = slots[index];
    const Request* request = request_of(slot);
    if (!request || request->missing) {
      slot = {};
      continue;
    }
    if (!target_is_live) slot.stamp = Slot::Stamp(request->age, State::kReady);
    if (size_t(request->record) == index) ages[index] = request->age, ledger.requests++;
    ledger.used[index < size_t(capacity[kv::kDevice]) ? kv::kDevice : kv::kHost]++;
    ledger.top = index + 1;
  }

  const std::vector<uint32_t> rings(2 * capacity[kv::kDevice]);
  Copy(*directory, view.slots(), slots.data(), slots.size() * sizeof(Slot));
  Copy(*directory, view.slots() + slots.size(), rings.data(), rings.size() * sizeof(uint32_t));
  Copy(*directory, &view.header->ledger, &ledger, sizeof ledger);
  Copy(*status_page, view.arrivals.ages, ages.data(), ages.size() * sizeof(uint64_t));
  Copy(*status_page, &reinterpret_cast<StatusPage*>(status_page->address())->counts[queue],
       static_cast<kv::Counts*>(&ledger), sizeof(kv::Counts));
  SetFlag(0, 0);
}

// Each copy has finished before the next begins, which stands in for the fences of lock.h.
void HostQueue::Copy(const Segment& segment, void* to, const void* from, size_t nbytes) const {
  segment.on_host() ? void(memcpy(to, from, nbytes)) : device.Copy(to, from, nbytes);
  KvBlock::Fence();
}

// As the first client, which never backs off.
void HostQueue::TakeLock(bool target_is_live) const {
  SetFlag(0, 1);
  for (int client = 1; client < sources + !target_is_live; client++) SetFlag(client, 0);
  const uint64_t deadline = KvBlock::Now() + uint64_t(Min(timeout * 1e9, 1e18)) + kv::kLockGraceNs;
  for (uint32_t spins = 1, flag;; KvBlock::Spin(spins++)) {
    Copy(*directory, &flag, &View().header->wants_lock[sources], sizeof flag);
    if (!flag) return;
    if (KvBlock::Now() < deadline) continue;
    SetFlag(0, 0);
    throw std::runtime_error("a rank of the target has kept the link's lock");
  }
}

void HostQueue::SetFlag(int client, uint32_t value) const {
  Copy(*directory, &View().header->wants_lock[client], &value, sizeof value);
}

}  // namespace jx::cpu
