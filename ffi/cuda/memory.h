// The two kinds of memory that GPUs share.
#pragma once

#include <optional>

#include "core/host_memory.h"
#include "cuda/driver.h"

namespace jx::cuda {

// Virtual memory, which unlike cudaMalloc's is shared one allocation at a time. The driver frees
// it when no process has a mapping or a handle left, so owner and importers close in any order.
//
// The fabric path has run against a fake driver only.
class DeviceSegment : public Segment {
 public:
  // Without `for_rdma`, a network card cannot reach it.
  DeviceSegment(int ordinal, size_t nbytes, Sharing sharing, bool for_rdma);
  DeviceSegment(int ordinal, size_t nbytes, Handle handle);
  ~DeviceSegment() override;

  bool on_host() const override { return false; }
  Handle Export() override;
  void Allow(int ordinal);

 private:
  DeviceSegment(int ordinal, Sharing sharing);
  void Map(CUmemGenericAllocationHandle allocation, size_t nbytes);

  CUmemAllocationProp properties_{};
  size_t granularity_;
  std::optional<CUmemGenericAllocationHandle> allocation_;
  CUdeviceptr range_ = 0;
};

// Host memory that every GPU of the process reads and writes at the host's own address.
class PinnedSegment : public HostSegment {
 public:
  // `origin` is a `Sharing` or a `Handle`.
  template <class Origin>
  PinnedSegment(CUcontext context, size_t nbytes, const Origin& origin)
      : HostSegment(RoundUp(nbytes, 4096), origin), context_(context) {
    JX_DRIVER(cuMemHostRegister, address_, nbytes_,
              CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
  }
  ~PinnedSegment() override;

 private:
  CUcontext context_;
};

}  // namespace jx::cuda
