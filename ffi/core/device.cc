#include "core/device.h"

#include <pthread.h>

namespace jx {
namespace {

std::mutex aside_mutex;
// A forked child starts with none, since it cannot use its parent's driver.
using Aside = std::vector<std::unique_ptr<Segment>>;
Aside* aside = [] {
  pthread_atfork(nullptr, nullptr, [] { aside = new Aside; });
  return new Aside;
}();

}  // namespace

void SetAside(Segment* segment) {
  std::lock_guard lock(aside_mutex);
  aside->emplace_back(segment);
}

bool HasSetAside() {
  std::lock_guard lock(aside_mutex);
  return !aside->empty();
}

void FreeSetAside() {
  Aside freed;  // After the lock.
  std::lock_guard lock(aside_mutex);
  freed.swap(*aside);
}

template <class NewTable>
std::byte* Device::Pool::Take(size_t nbytes, NewTable new_table) {
  std::lock_guard lock(mutex_);
  if (free_.empty()) {
    const Segment& table = *tables_.emplace_back(new_table());
    for (size_t offset = 0; offset + nbytes <= table.nbytes(); offset += nbytes) {
      free_.push_back(table.address() + offset);
    }
  }
  std::byte* piece = free_.back();
  free_.pop_back();
  return piece;
}

void Device::Pool::Return(std::byte* piece) {
  std::lock_guard lock(mutex_);
  free_.push_back(piece);
}

class Device::Page : public Segment {
 public:
  Page(Pool& pool, std::byte* address) : pool_(pool) {
    address_ = address;
    nbytes_ = kPageBytes;
    memset(address_, 0, nbytes_);
  }
  ~Page() override { pool_.Return(address_); }

  Handle Export() override { throw std::runtime_error("a page cannot be shared"); }

 private:
  Pool& pool_;
};

std::shared_ptr<Segment> Device::TakePage() {
  auto new_table = [&] { return AllocateHost(64 * kPageBytes, Sharing::kNone); };
  return std::make_shared<Page>(pages_, pages_.Take(kPageBytes, new_table));
}

Control* Device::TakeControl() {
  auto new_table = [&] { return Allocate(kGranularity, Sharing::kNone); };
  return reinterpret_cast<Control*>(controls_.Take(RoundUp(sizeof(Control), 128), new_table));
}

void Device::ReturnControl(Control* control) {
  controls_.Return(reinterpret_cast<std::byte*>(control));
}

}  // namespace jx
