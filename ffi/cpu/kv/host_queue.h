// What a host does with a queue in any kind of link: it lists the arrivals, and repairs the
// directory after a failure. The memory may be a device's.
#pragma once

#include "core/device.h"
#include "core/kv/lock.h"

namespace jx::cpu {

// A copy of the complete records of a table of arrivals, oldest first.
struct Records {
  std::vector<uint64_t> ages;
  std::vector<int32_t> slots;
  std::vector<int32_t> words;  // A row of `kv::Arrivals::fields()` for each.
};

struct HostQueue {
  Device& device;
  std::shared_ptr<Segment> directory, status_page;
  int32_t queue;
  std::array<int32_t, 2> capacity;
  int32_t metadata_size;
  int32_t sources;  // The clients to the lock on the source's side.
  double timeout;

  kv::Directory View() const;

  // It takes no lock, and waits for no kernel if the status page is in host memory.
  Records Pending() const;

  // By all calls so far. No call may be running.
  uint64_t SlotsScanned() const;

  // Rebuilds the directory, whose last holder may have died in the middle of a change. It keeps
  // nothing but the requests that are whole, and those only with `keeps`. No source may be in a
  // call. With `target_is_live` the target may be, and its receives are left alone.
  void Repair(bool keeps, bool target_is_live) const;

 private:
  void Copy(const Segment& segment, void* to, const void* from, size_t nbytes) const;
  void TakeLock(bool target_is_live) const;
  void SetFlag(int client, uint32_t value) const;
};

}  // namespace jx::cpu
