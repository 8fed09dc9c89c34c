// The CUDA handler of markers: see jax_ext/_setup/markers.py.
#pragma once

#include "xla/ffi/api/c_api.h"

namespace jx::cuda {

XLA_FFI_Handler* MarkerHandler();

}  // namespace jx::cuda
