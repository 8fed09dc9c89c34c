#include "cuda/device.h"
#include "cuda/machine.h"

namespace jx::cuda {
namespace {

CUdevice DeviceOf(int gpu) {
  CUdevice device;
  JX_DRIVER(cuInit, 0);
  JX_DRIVER(cuDeviceGet, &device, gpu);
  return device;
}

}  // namespace

int Machine::CompilerVersion() { return CUDA_VERSION; }

std::vector<int> Machine::Architectures() {
  std::vector<int> all;
  for (int architecture : {__CUDA_ARCH_LIST__}) all.push_back(architecture / 10);
  return all;
}

int Machine::DriverVersion() {
  int version;
  JX_DRIVER(cuDriverGetVersion, &version);
  return version;
}

std::vector<std::string> Machine::Uuids() {
  int count;
  JX_DRIVER(cuInit, 0);
  JX_DRIVER(cuDeviceGetCount, &count);
  std::vector<std::string> all(count);
  for (int gpu = 0; gpu < count; gpu++) {
    CUuuid uuid;
    JX_DRIVER(cuDeviceGetUuid_v2, &uuid, DeviceOf(gpu));  // It tells MIG instances apart.
    for (unsigned char byte : uuid.bytes) {
      for (int digit : {byte >> 4, byte & 15}) all[gpu] += "0123456789abcdef"[digit];
    }
  }
  return all;
}

int Machine::Capability(int gpu) { return DeviceAt<Device>(gpu).capability(); }

static CUcontext ContextOf(int gpu) {
  DeviceAt<Device>(gpu);  // It keeps the primary context alive.
  const CUdevice device = DeviceOf(gpu);
  CUcontext context;
  JX_DRIVER(cuDevicePrimaryCtxRetain, &context, device);
  JX_DRIVER(cuDevicePrimaryCtxRelease, device);
  return context;
}

void Machine::MakeCurrent(int gpu) { JX_DRIVER(cuCtxPushCurrent, ContextOf(gpu)); }

size_t Machine::FreeBytes(int gpu) {
  Current current(ContextOf(gpu));
  size_t free, total;
  JX_DRIVER(cuMemGetInfo, &free, &total);
  return free;
}

static int AttributeOf(int gpu, CUdevice_attribute attribute) {
  int value;
  JX_DRIVER(cuDeviceGetAttribute, &value, attribute, DeviceOf(gpu));
  return value;
}

bool Machine::OrdersRdmaWrites(int gpu) {
  return AttributeOf(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >=
         CU_GPU_DIRECT_RDMA_WRITES_ORDERING_ALL_DEVICES;
}

bool Machine::CanFlushRdmaWrites(int gpu) {
  return AttributeOf(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) &
         CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
}

void Machine::FlushRdmaWrites(int gpu) {
  Current current(ContextOf(gpu));
  JX_DRIVER(cuFlushGPUDirectRDMAWrites, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
            CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES);
}

bool Machine::HasPeerAccess(int user, int owner) {
  int can;
  JX_DRIVER(cuDeviceCanAccessPeer, &can, DeviceOf(user), DeviceOf(owner));
  return can;
}

bool Machine::HasNativeAtomics(int user, int owner) {
  int has;
  JX_DRIVER(cuDeviceGetP2PAttribute, &has, CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED,
            DeviceOf(user), DeviceOf(owner));
  return has;
}

}  // namespace jx::cuda
