// A GPU, reached through the primary context that XLA uses too.
#pragma once

#include "core/device.h"
#include "cuda/driver.h"

namespace jx::cuda {

class Device : public jx::Device {
 public:
  explicit Device(int ordinal);

  std::shared_ptr<Segment> Allocate(size_t nbytes, Sharing sharing) override;
  std::shared_ptr<Segment> AllocateHost(size_t nbytes, Sharing sharing) override;
  std::shared_ptr<Segment> Import(size_t nbytes, const Handle& handle) override;
  std::shared_ptr<Segment> ImportHost(size_t nbytes, const Handle& handle) override;
  bool CanReach(const jx::Device& owner) override;
  void GainAccess(Segment& segment) override;

  void Copy(void* to, const void* from, size_t nbytes) override;
  void Fill(void* to, uint8_t byte, size_t nbytes) override;
  void FillWords(void* to, uint32_t word, size_t nbytes, Stream stream) override;

  void LoadKernels() override;

  CUcontext context() const { return context_; }

 private:
  template <class Origin>
  std::shared_ptr<Segment> Pin(size_t nbytes, const Origin& origin);

  CUdevice device_;
  CUcontext context_;
  CUstream stream_;  // Our own, which waits for no other.
  int max_shared_bytes_;
  bool shares_host_addresses_, has_rdma_;
  std::once_flag loaded_;
};

}  // namespace jx::cuda
