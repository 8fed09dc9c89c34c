// What set-up needs from a back end: memory that several devices can reach, and facts about them.
// All of it throws std::runtime_error on failure. Handlers call only `FillWords`.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "core/layout.h"

namespace jx {

// Set-up tries another way after any failure to share memory but this one.
struct OutOfMemory : std::runtime_error {
  using runtime_error::runtime_error;
};

// How other processes can get at a segment: not at all, on this host, or over NVLink from another.
enum class Sharing { kNone, kDescriptor, kFabric };

using FabricHandle = std::array<char, 64>;
using Handle = std::variant<int, FabricHandle>;

// One of XLA's CUDA streams. Null is the device's own, and on CPU the only one.
using Stream = void*;

// A mapping that lasts as long as this object. Its address is the same on every device of this
// process that has been given access.
class Segment : public std::enable_shared_from_this<Segment> {
 public:
  Segment(const Segment&) = delete;
  virtual ~Segment() = default;

  std::byte* address() const { return address_; }
  size_t nbytes() const { return nbytes_; }

  // Whether the host can use the address.
  virtual bool on_host() const { return true; }

  // Once, for the owner of a segment that was allocated to be shared. The caller closes a
  // descriptor.
  virtual Handle Export() = 0;

 protected:
  Segment() = default;
  std::byte* address_ = nullptr;
  size_t nbytes_ = 0;
};

// Unpinning host memory waits for every kernel, and keeps other threads from launching meanwhile.
// So such a segment is only set aside when its last user lets go, until a time when none waits.
void SetAside(Segment* segment);
bool HasSetAside();
void FreeSetAside();

// There is one per device, and it lives as long as the process.
class Device {
 public:
  // Sizes are rounded up to this on every back end, so that all plan alike.
  static constexpr size_t kGranularity = 2 << 20;
  static constexpr size_t kPageBytes = 4096;

  Device(const Device&) = delete;
  virtual ~Device() = default;

  int ordinal() const { return ordinal_; }
  int sm_count() const { return sm_count_; }
  int capability() const { return capability_; }  // 90 for Hopper, 0 on CPU.

  // Memory on this device, and pinned host memory. Only this device has access at first.
  virtual std::shared_ptr<Segment> Allocate(size_t nbytes, Sharing sharing) = 0;
  virtual std::shared_ptr<Segment> AllocateHost(size_t nbytes, Sharing sharing) = 0;
  // The same, mapped from another process. A descriptor stays the caller's.
  virtual std::shared_ptr<Segment> Import(size_t nbytes, const Handle& handle) = 0;
  virtual std::shared_ptr<Segment> ImportHost(size_t nbytes, const Handle& handle) = 0;
  virtual bool CanReach(const Device& owner) = 0;
  virtual void GainAccess(Segment& segment) = 0;

  // Copies made by this device. They have finished on return, but may have queued behind a kernel.
  virtual void Copy(void* to, const void* from, size_t nbytes) = 0;
  virtual void Fill(void* to, uint8_t byte, size_t nbytes) = 0;
  // On one of XLA's streams it is only queued.
  virtual void FillWords(void* to, uint32_t word, size_t nbytes, Stream stream) = 0;

  virtual void LoadKernels() = 0;

  // A zeroed page of `AllocateHost` memory for this process alone. Pages are handed on and never
  // unpinned, which would wait for every kernel.
  std::shared_ptr<Segment> TakePage();
  Control* TakeControl();
  void ReturnControl(Control* control);

 protected:
  explicit Device(int ordinal) : ordinal_(ordinal) {}
  int ordinal_, sm_count_ = 1, capability_ = 0;

 private:
  // Pieces of one size, from tables that are never freed.
  class Pool {
   public:
    template <class NewTable>
    std::byte* Take(size_t nbytes, NewTable new_table);
    void Return(std::byte* piece);

   private:
    std::mutex mutex_;
    std::vector<std::shared_ptr<Segment>> tables_;
    std::vector<std::byte*> free_;
  };
  class Page;

  Pool controls_, pages_;
};

// The `Device` of type D with this ordinal, made on first use.
template <class D>
D& DeviceAt(int ordinal) {
  static std::mutex mutex;
  static auto& devices = *new std::vector<D*>;
  std::lock_guard lock(mutex);
  for (D* device : devices) {
    if (device->ordinal() == ordinal) return *device;
  }
  return *devices.emplace_back(new D(ordinal));
}

}  // namespace jx
