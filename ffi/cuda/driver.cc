#include "cuda/driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "core/device.h"

namespace jx::cuda {

namespace {

void* Symbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (!symbol) throw std::runtime_error(std::string("the NVIDIA driver is too old for ") + name);
  return symbol;
}

std::string VersionText(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

// Our kernels, and the runtime that is linked in, need a driver of their major version or later.
void* OpenDriver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error("the NVIDIA driver (libcuda.so.1) was not found");
  int version = 0;
  reinterpret_cast<decltype(&cuDriverGetVersion)>(Symbol(library, "cuDriverGetVersion"))(&version);
  if (version / 1000 >= CUDA_VERSION / 1000) return library;
  throw std::runtime_error(
      "jax_ext was built with CUDA " + VersionText(CUDA_VERSION) +
      ", but the NVIDIA driver is for CUDA " + VersionText(version) +
      ". Install a newer driver (580 or later for CUDA 13, and 525 or later for CUDA 12). Or, "
      "beside jax[cuda12], install jax_ext again with CUDACXX set to the nvcc of CUDA 12.8 or "
      "12.9");
}

}  // namespace

void* DriverSymbol(const char* name) {
  static void* library = OpenDriver();
  return Symbol(library, name);
}

void CheckDriver(CUresult result, const char* name) {
  if (result == CUDA_SUCCESS) return;
  const char* error = nullptr;
  JX_DRIVER_FUNCTION(cuGetErrorName)(result, &error);
  std::string what = std::string(name) + " failed with " + (error ? error : std::to_string(result));
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory(what);
  throw std::runtime_error(what);
}

}  // namespace jx::cuda
