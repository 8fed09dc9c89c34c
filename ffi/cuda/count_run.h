// Keeps the calls of different runs apart. Each run adds one to the high 16 bits of its rank's
// epoch, so a rank that has skipped a call and begun the next run disagrees with its peers. The low
// bits stay in step, and so the ranks still see each other's handshakes and announcements.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace jx::cuda {

void CountRun(int64_t key, int ordinal, CUstream stream);

}  // namespace jx::cuda
