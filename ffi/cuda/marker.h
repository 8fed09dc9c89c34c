// The CUDA handler of markers: see core/marker.h.
#pragma once

#include "core/site.h"

namespace jx::cuda {

Handlers MarkerHandlers();

}  // namespace jx::cuda
