// A stand-in libcuda.so.1 that shows one GPU to a process as SPLIT_GPU devices.
// Each device is a green context with its own share of the SMs, so the
// kernels of all ranks run at once. Every other driver call reaches the real library.
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define STRING(name) #name
#define REAL(name)                                                              \
  ({                                                                            \
    static __typeof__(&name) _Atomic real;                                      \
    if (!real) real = dlsym(dlopen("libcuda_real.so", RTLD_NOW), STRING(name)); \
    (__typeof__(&name))real;                                                    \
  })
#define CHECK(call)                                              \
  do {                                                           \
    CUresult result = (call);                                    \
    if (result) {                                                \
      fprintf(stderr, "split_gpu: %s gave %d\n", #call, result); \
      abort();                                                   \
    }                                                            \
  } while (0)

enum { kMaxDevices = 16 };
static CUcontext contexts[kMaxDevices];
static int sm_count;
static pthread_once_t carved = PTHREAD_ONCE_INIT;
// Every CUdevice is the physical one, so "which device" is the last ordinal this thread named.
static __thread int ordinal;

static unsigned device_count(void) { return atoi(getenv("SPLIT_GPU")); }

static void carve(void) {
  CUcontext primary;
  CUdevResource whole, parts[kMaxDevices];
  unsigned made = 0;
  CHECK(REAL(cuDevicePrimaryCtxRetain)(&primary, 0));
  CHECK(REAL(cuDeviceGetDevResource)(0, &whole, CU_DEV_RESOURCE_TYPE_SM));
  // The largest equal shares that still allow thread block clusters.
  for (int share = whole.sm.smCount / device_count() / 8 * 8; made != device_count(); share -= 8) {
    CHECK(share > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION);
    made = device_count();
    CHECK(REAL(cuDevSmResourceSplitByCount)(parts, &made, &whole, NULL, 0, share));
  }
  sm_count = parts[0].sm.smCount;
  for (unsigned i = 0; i < made; i++) {
    CUdevResourceDesc description;
    CUgreenCtx green;
    CHECK(REAL(cuDevResourceGenerateDesc)(&description, &parts[i], 1));
    CHECK(REAL(cuGreenCtxCreate)(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
    CHECK(REAL(cuCtxFromGreenCtx)(&contexts[i], green));
  }
}

static CUmemLocation physical(CUmemLocation location) {
  if (location.type == CU_MEM_LOCATION_TYPE_DEVICE) location.id = 0;
  return location;
}

CUresult cuDeviceGetCount(int* count) {
  CUresult result = REAL(cuDeviceGetCount)(count);
  if (!result && *count) *count = device_count();
  return result;
}

CUresult cuDeviceGet(CUdevice* device, int wanted) {
  if (wanted < 0 || wanted >= (int)device_count()) return CUDA_ERROR_INVALID_DEVICE;
  ordinal = wanted;
  return REAL(cuDeviceGet)(device, 0);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  pthread_once(&carved, carve);
  *context = contexts[ordinal];
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (attribute != CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    return REAL(cuDeviceGetAttribute)(value, attribute, 0);
  pthread_once(&carved, carve);
  *value = sm_count;
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* available, size_t* total) {
  CUresult result = REAL(cuMemGetInfo)(available, total);
  *available /= device_count();
  *total /= device_count();
  return result;
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice from, CUdevice to) {
  *can = 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) { return CUDA_SUCCESS; }

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* wanted, unsigned long long flags) {
  CUmemAllocationProp properties = *wanted;
  properties.location = physical(properties.location);
  return REAL(cuMemCreate)(handle, size, &properties, flags);
}

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp* wanted,
                                       CUmemAllocationGranularity_flags flags) {
  CUmemAllocationProp properties = *wanted;
  properties.location = physical(properties.location);
  return REAL(cuMemGetAllocationGranularity)(size, &properties, flags);
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* wanted,
                        size_t count) {
  for (size_t i = 0; i < count; i++) {
    CUmemAccessDesc access = wanted[i];
    access.location = physical(access.location);
    CUresult result = REAL(cuMemSetAccess)(address, size, &access, 1);
    if (result) return result;
  }
  return CUDA_SUCCESS;
}
