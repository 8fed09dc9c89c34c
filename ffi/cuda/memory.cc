#include "cuda/memory.h"

namespace jx::cuda {
namespace {

CUmemAllocationHandleType HandleType(Sharing sharing) {
  return sharing == Sharing::kDescriptor ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
         : sharing == Sharing::kFabric   ? CU_MEM_HANDLE_TYPE_FABRIC
                                         : CU_MEM_HANDLE_TYPE_NONE;
}

Sharing SharingOf(const Handle& handle) {
  return std::holds_alternative<int>(handle) ? Sharing::kDescriptor : Sharing::kFabric;
}

}  // namespace

// The public constructors delegate to this one, so that the destructor runs if they throw.
DeviceSegment::DeviceSegment(int ordinal, Sharing sharing) {
  properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties_.requestedHandleTypes = HandleType(sharing);
  properties_.location = {CU_MEM_LOCATION_TYPE_DEVICE, ordinal};
  JX_DRIVER(cuMemGetAllocationGranularity, &granularity_, &properties_,
            CU_MEM_ALLOC_GRANULARITY_MINIMUM);
}

DeviceSegment::DeviceSegment(int ordinal, size_t nbytes, Sharing sharing, bool for_rdma)
    : DeviceSegment(ordinal, sharing) {
  nbytes = RoundUp(nbytes, Max(granularity_, Device::kGranularity));
  properties_.allocFlags.gpuDirectRDMACapable = for_rdma;
  CUmemGenericAllocationHandle allocation;
  JX_DRIVER(cuMemCreate, &allocation, nbytes, &properties_, 0);
  Map(allocation, nbytes);
}

DeviceSegment::DeviceSegment(int ordinal, size_t nbytes, Handle handle)
    : DeviceSegment(ordinal, SharingOf(handle)) {
  static_assert(sizeof(FabricHandle) == sizeof(CUmemFabricHandle));
  // A descriptor is passed as the pointer's value, and a fabric handle by its address.
  const int* descriptor = std::get_if<int>(&handle);
  void* shared = descriptor ? reinterpret_cast<void*>(intptr_t(*descriptor))
                            : std::get<FabricHandle>(handle).data();
  CUmemGenericAllocationHandle allocation;
  JX_DRIVER(cuMemImportFromShareableHandle, &allocation, shared, properties_.requestedHandleTypes);
  Map(allocation, nbytes);
}

DeviceSegment::~DeviceSegment() {
  if (address_) JX_DRIVER_FUNCTION(cuMemUnmap)(range_, nbytes_);
  if (range_) JX_DRIVER_FUNCTION(cuMemAddressFree)(range_, nbytes_);
  if (allocation_) JX_DRIVER_FUNCTION(cuMemRelease)(*allocation_);
}

Handle DeviceSegment::Export() {
  auto exported = [&](auto handle) -> Handle {
    JX_DRIVER(cuMemExportToShareableHandle, &handle, *allocation_, properties_.requestedHandleTypes,
              0);
    return handle;
  };
  const bool fabric = properties_.requestedHandleTypes == CU_MEM_HANDLE_TYPE_FABRIC;
  return fabric ? exported(FabricHandle{}) : exported(-1);
}

void DeviceSegment::Allow(int ordinal) {
  CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, ordinal},
                         CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  JX_DRIVER(cuMemSetAccess, range_, nbytes_, &access, 1);
}

void DeviceSegment::Map(CUmemGenericAllocationHandle allocation, size_t nbytes) {
  allocation_ = allocation;
  nbytes_ = nbytes;
  CUdeviceptr range;
  JX_DRIVER(cuMemAddressReserve, &range, nbytes, granularity_, 0, 0);
  range_ = range;
  JX_DRIVER(cuMemMap, range, nbytes, 0, allocation, 0);
  address_ = reinterpret_cast<std::byte*>(range);
  Allow(properties_.location.id);
}

PinnedSegment::~PinnedSegment() {
  // This fails only at exit, once the driver has let go of everything.
  if (JX_DRIVER_FUNCTION(cuCtxPushCurrent)(context_) != CUDA_SUCCESS) return;
  JX_DRIVER_FUNCTION(cuMemHostUnregister)(address_);
  JX_DRIVER_FUNCTION(cuCtxPopCurrent)(&context_);
}

}  // namespace jx::cuda
