// A libcuda.so.1 and libnvidia-ml.so.1 with no GPU behind them, for the parts that set-up uses.
//
// Device memory is a memfd, and a fabric handle names one in /proc. Every `RULE` is a requirement
// that cuda.h documents, so a call that breaks one fails here as it may on hardware.
#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { kGranularity = 2 << 20, kMost = 64 };
enum { kNoAccess, kPcie, kNvLink };
// JAX gives process p the CPU devices from p * kStride on. So that is how many GPUs are listed.
enum { kStride = 2048, kOrdinals = 2 * kStride + 2 };

typedef struct {
  bool live;
  int descriptor, device;
  CUmemAllocationHandleType kinds;
} Allocation;

typedef struct {
  CUdeviceptr start;
  size_t size;
  bool mapped;
  int device, allowed[16], allowed_count;
} Range;

static Allocation allocations[kMost];
static Range ranges[kMost];
static __thread int contexts[8], depth;

// Tests read and write these.
int fake_calls;             // Of those that can fail.
int fake_failing_call;      // The value of `fake_calls` at which one fails, or 0.
int fake_failure;           // With this code.
int fake_refused_creation;  // Handle types, as a mask.
int fake_refused_import;
int fake_losing_device = -1;  // Its writes to other devices vanish.
int fake_live;                // Handles, reservations, mappings and registrations.
int fake_queries, fake_fabric_imports, fake_broken_rules, fake_fills;
int fake_version = CUDA_VERSION;
int fake_free_mib = 1024;
int fake_link = kNvLink;  // Between any two GPUs.
int fake_one_card;        // Every ordinal is the same GPU.
int fake_hidden = -1;     // A GPU that CUDA does not list,
int fake_in_container;    // and that NVML does not either.

#define MAY_FAIL() \
  if (++fake_calls == fake_failing_call) return fake_failure

#define RULE(condition)                                             \
  if (!(condition)) {                                               \
    fprintf(stderr, "%s requires that %s\n", __func__, #condition); \
    fake_broken_rules++;                                            \
    return CUDA_ERROR_INVALID_VALUE;                                \
  }

static Range* range_at(CUdeviceptr address) {
  for (Range* r = ranges; r < ranges + kMost; r++) {
    if (r->start && address >= r->start && address < r->start + r->size) return r;
  }
  return NULL;
}

// Handles count from 0, since nothing says that 0 is not one.
static CUresult keep(CUmemGenericAllocationHandle* handle, Allocation allocation) {
  for (*handle = 0; allocations[*handle].live;) ++*handle;
  allocations[*handle] = allocation;
  fake_live++;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_OUT_OF_MEMORY   ? "CUDA_ERROR_OUT_OF_MEMORY"
          : error == CUDA_ERROR_NOT_PERMITTED ? "CUDA_ERROR_NOT_PERMITTED"
                                              : NULL;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) {
  *version = fake_version;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = kOrdinals;
  return CUDA_SUCCESS;
}

// It ends in the ordinal. A hidden GPU's place in the list is taken by a stranger.
CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  const int card = fake_one_card ? 0 : device;
  *uuid = (CUuuid){{[0] = device == fake_hidden, [14] = card >> 8, [15] = card}};
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

// Devices differ in size, and claim every feature.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  fake_queries++;
  *value = attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? 100 - device % 17 : 1;
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice from, CUdevice to) {
  *can = fake_link != kNoAccess;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetP2PAttribute(int* value, CUdevice_P2PAttribute attribute, CUdevice from,
                                 CUdevice to) {
  RULE(from != to && !fake_one_card);
  RULE(attribute == CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED);
  *value = fake_link == kNvLink;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return CUDA_SUCCESS; }

CUresult cuMemGetInfo(size_t* available, size_t* total) {
  RULE(depth > 0);
  *available = *total = (size_t)fake_free_mib << 20;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = (CUcontext)(intptr_t)(device + 1);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  contexts[depth++] = (intptr_t)context - 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  RULE(depth-- > 0);
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) { return CUDA_SUCCESS; }
CUresult cuStreamCreate(CUstream* stream, unsigned flags) { return CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream stream) { return CUDA_SUCCESS; }

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags option) {
  MAY_FAIL();
  *granularity = kGranularity;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  MAY_FAIL();
  RULE(flags == 0 && size % kGranularity == 0 && !properties->win32HandleMetaData);
  RULE(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED);
  RULE(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  if (properties->requestedHandleTypes & fake_refused_creation) return CUDA_ERROR_NOT_PERMITTED;
  int descriptor = memfd_create("fake device memory", 0);
  if (ftruncate(descriptor, size)) return CUDA_ERROR_OUT_OF_MEMORY;
  return keep(handle, (Allocation){true, descriptor, properties->location.id,
                                   properties->requestedHandleTypes});
}

CUresult cuMemExportToShareableHandle(void* shared, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType kind, unsigned long long flags) {
  MAY_FAIL();
  RULE(flags == 0 && allocations[handle].live && (allocations[handle].kinds & kind));
  if (kind == CU_MEM_HANDLE_TYPE_FABRIC) {
    // The last byte counts too.
    memset(shared, 0xff, sizeof(CUmemFabricHandle));
    sprintf(shared, "/proc/%d/fd/%d", getpid(), allocations[handle].descriptor);
  } else {
    *(int*)shared = dup(allocations[handle].descriptor);
  }
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shared,
                                        CUmemAllocationHandleType kind) {
  MAY_FAIL();
  if (kind & fake_refused_import) return CUDA_ERROR_NOT_PERMITTED;
  const bool fabric = kind == CU_MEM_HANDLE_TYPE_FABRIC;
  RULE(!fabric || ((CUmemFabricHandle*)shared)->data[CU_IPC_HANDLE_SIZE - 1] == 0xff);
  int descriptor = fabric ? open(shared, O_RDWR) : dup((intptr_t)shared);
  if (fabric && descriptor < 0) return CUDA_ERROR_INVALID_HANDLE;  // Its owner has given up.
  RULE(descriptor >= 0);
  fake_fabric_imports += fabric;
  return keep(handle, (Allocation){true, descriptor, -1, CU_MEM_HANDLE_TYPE_NONE});
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  RULE(allocations[handle].live);
  close(allocations[handle].descriptor);
  allocations[handle].live = false;
  fake_live--;
  return CUDA_SUCCESS;
}

// It aligns no further than it is asked to.
CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  MAY_FAIL();
  RULE(flags == 0 && size % getpagesize() == 0 && (alignment & (alignment - 1)) == 0);
  char* room = mmap(NULL, size + kGranularity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  size_t before = alignment ? -(size_t)room % alignment : getpagesize();
  munmap(room, before);
  munmap(room + before + size, kGranularity - before);
  Range* range = ranges;
  while (range->start) range++;
  *range = (Range){*start = (CUdeviceptr)room + before, size};
  fake_live++;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
  Range* range = range_at(start);
  RULE(range && range->start == start && range->size == size && !range->mapped);
  munmap((void*)start, size);
  range->start = 0;
  fake_live--;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  MAY_FAIL();
  Range* range = range_at(start);
  const Allocation* allocation = &allocations[handle];
  RULE(flags == 0 && offset == 0 && start % kGranularity == 0 && size % kGranularity == 0);
  RULE(range && !range->mapped && start + size <= range->start + range->size);
  RULE(allocation->live && size <= lseek(allocation->descriptor, 0, SEEK_END));
  mmap((void*)start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, allocation->descriptor,
       0);
  *range = (Range){range->start, range->size, true, allocation->device};
  fake_live++;
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  Range* range = range_at(start);
  RULE(range && range->mapped && range->start == start && range->size == size);
  mmap((void*)start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  range->mapped = false;
  fake_live--;
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc* access,
                        size_t count) {
  MAY_FAIL();
  Range* range = range_at(start);
  RULE(range && range->mapped && start + size <= range->start + range->size);
  for (size_t i = 0; i < count; i++) {
    RULE(access[i].location.type == CU_MEM_LOCATION_TYPE_DEVICE);
    RULE(access[i].flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    range->allowed[range->allowed_count++] = access[i].location.id;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* start, size_t size, unsigned flags) {
  MAY_FAIL();
  RULE(depth > 0);
  fake_live++;
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* start) {
  RULE(depth > 0);
  fake_live--;
  return CUDA_SUCCESS;
}

// A mapping starts with no access for any device.
static bool may_touch(CUdeviceptr address) {
  const Range* range = range_at(address);
  bool allowed = !range;
  for (int i = 0; range && i < range->allowed_count; i++) {
    allowed |= range->mapped && range->allowed[i] == contexts[depth - 1];
  }
  return allowed;
}

static bool is_lost(CUdeviceptr address) {
  const Range* range = range_at(address);
  return range && contexts[depth - 1] == fake_losing_device && range->device != fake_losing_device;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  RULE(depth > 0 && may_touch(to) && may_touch(from));
  if (!is_lost(to)) memcpy((void*)to, (void*)from, size);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t size, CUstream stream) {
  MAY_FAIL();
  RULE(depth > 0 && may_touch(to));
  fake_fills++;
  if (!is_lost(to)) memset((void*)to, byte, size);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned word, size_t count, CUstream stream) {
  RULE(depth > 0 && may_touch(to) && to % 4 == 0);
  for (size_t i = 0; i < count; i++) ((unsigned*)to)[i] = word;
  return CUDA_SUCCESS;
}

// NVML. A handle is one more than the ordinal.
enum { kNvmlNotFound = 6, kNvmlWrite = 1, kNvmlNotSupported = 5 };

int nvmlInit_v2(void) { return 0; }

int nvmlSystemGetDriverVersion(char* text, unsigned length) {
  snprintf(text, length, "580.1.2");
  return 0;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, intptr_t* handle) {
  RULE(strlen(uuid) == 40 && !strncmp(uuid, "GPU-", 4));
  const int device = strtol(uuid + 28, NULL, 16);
  *handle = device + 1;
  return device == fake_hidden && fake_in_container ? kNvmlNotFound : 0;
}

int nvmlDeviceGetP2PStatus(intptr_t from, intptr_t to, int feature, int* status) {
  RULE(from && to && from != to && feature >= 1 && feature <= 3);
  *status = fake_link >= (feature == kNvmlWrite ? kPcie : kNvLink) ? 0 : kNvmlNotSupported;
  return 0;
}
