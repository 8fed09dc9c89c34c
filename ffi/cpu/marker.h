// The CPU handler of markers: see core/marker.h.
#pragma once

#include "core/site.h"

namespace jx::cpu {

Handlers MarkerHandlers();

}  // namespace jx::cpu
