// Keeps the calls of different runs apart. Each run moves its rank's epoch on, so a rank that has
// left out a call and begun the next run sends handshakes that its waiting peers do not accept.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace jx::cuda {

void CountRun(int64_t key, int ordinal, CUstream stream);

}  // namespace jx::cuda
