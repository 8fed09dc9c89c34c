// A CPU device: all memory is host memory, and every device reaches it.
#pragma once

#include <algorithm>

#include "core/host_memory.h"
#include "cpu/block.h"

namespace jx::cpu {

class Device : public jx::Device {
 public:
  explicit Device(int ordinal) : jx::Device(ordinal) {}

  std::shared_ptr<Segment> Allocate(size_t nbytes, Sharing sharing) override {
    return AllocateHost(RoundUp(nbytes, kGranularity), sharing);
  }
  std::shared_ptr<Segment> AllocateHost(size_t nbytes, Sharing sharing) override {
    return std::make_shared<HostSegment>(nbytes, sharing);
  }
  std::shared_ptr<Segment> Import(size_t nbytes, const Handle& handle) override {
    return ImportHost(nbytes, handle);
  }
  std::shared_ptr<Segment> ImportHost(size_t nbytes, const Handle& handle) override {
    return std::make_shared<HostSegment>(nbytes, handle);
  }
  bool CanReach(const jx::Device&) override { return true; }
  void GainAccess(Segment&) override {}

  void Copy(void* to, const void* from, size_t nbytes) override { memcpy(to, from, nbytes); }
  void Fill(void* to, uint8_t byte, size_t nbytes) override { memset(to, byte, nbytes); }
  void FillWords(void* to, uint32_t word, size_t nbytes, Stream) override {
    const std::span words(static_cast<uint32_t*>(to), nbytes / sizeof word);
    if (nbytes > sizeof(Mailbox)) return void(std::ranges::fill(words, word));
    // Another thread may be reading a mailbox or a control block.
    for (uint32_t& each : words) Block::Store(&each, word);
  }

  void LoadKernels() override {}
};

}  // namespace jx::cpu
