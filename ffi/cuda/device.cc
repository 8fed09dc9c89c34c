#include "cuda/device.h"

#include "cuda/launch.h"
#include "cuda/memory.h"

namespace jx::cuda {
namespace {

CUdeviceptr Pointer(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

}  // namespace

Device::Device(int ordinal) : jx::Device(ordinal) {
  JX_DRIVER(cuInit, 0);
  JX_DRIVER(cuDeviceGet, &device_, ordinal);
  auto fact = [&](CUdevice_attribute attribute) {
    int value;
    JX_DRIVER(cuDeviceGetAttribute, &value, attribute, device_);
    return value;
  };
  sm_count_ = fact(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  capability_ = 10 * fact(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                fact(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  max_shared_bytes_ = fact(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  shares_host_addresses_ = fact(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM);
  has_rdma_ = fact(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
  JX_DRIVER(cuDevicePrimaryCtxRetain, &context_, device_);
  Current current(context_);
  JX_DRIVER(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
}

std::shared_ptr<Segment> Device::Allocate(size_t nbytes, Sharing sharing) {
  Current current(context_);
  return std::make_shared<DeviceSegment>(ordinal_, nbytes, sharing, has_rdma_);
}

std::shared_ptr<Segment> Device::Import(size_t nbytes, const Handle& handle) {
  Current current(context_);
  return std::make_shared<DeviceSegment>(ordinal_, nbytes, handle);
}

template <class Origin>
std::shared_ptr<Segment> Device::Pin(size_t nbytes, const Origin& origin) {
  if (!shares_host_addresses_) {
    throw std::runtime_error("this GPU cannot use host addresses for pinned memory");
  }
  Current current(context_);
  return {new PinnedSegment(context_, nbytes, origin), SetAside};
}

std::shared_ptr<Segment> Device::AllocateHost(size_t nbytes, Sharing sharing) {
  return Pin(nbytes, sharing);
}

std::shared_ptr<Segment> Device::ImportHost(size_t nbytes, const Handle& handle) {
  return Pin(nbytes, handle);
}

bool Device::CanReach(const jx::Device& owner) {
  if (&owner == this) return true;
  int can;
  JX_DRIVER(cuDeviceCanAccessPeer, &can, device_, static_cast<const Device&>(owner).device_);
  return can;
}

void Device::GainAccess(Segment& segment) {
  Current current(context_);
  if (auto* memory = dynamic_cast<DeviceSegment*>(&segment)) memory->Allow(ordinal_);
}

void Device::Copy(void* to, const void* from, size_t nbytes) {
  Current current(context_);
  JX_DRIVER(cuMemcpyAsync, Pointer(to), Pointer(from), nbytes, stream_);
  JX_DRIVER(cuStreamSynchronize, stream_);
}

void Device::Fill(void* to, uint8_t byte, size_t nbytes) {
  Current current(context_);
  JX_DRIVER(cuMemsetD8Async, Pointer(to), byte, nbytes, stream_);
  JX_DRIVER(cuStreamSynchronize, stream_);
}

void Device::FillWords(void* to, uint32_t word, size_t nbytes, Stream stream) {
  Current current(context_);
  JX_DRIVER(cuMemsetD32Async, Pointer(to), word, nbytes / sizeof word,
            stream ? static_cast<CUstream>(stream) : stream_);
  if (!stream) JX_DRIVER(cuStreamSynchronize, stream_);
}

void Device::LoadKernels() {
  std::call_once(loaded_, [&] {
    Current current(context_);
    LoadRegisteredKernels(max_shared_bytes_);
  });
}

}  // namespace jx::cuda
