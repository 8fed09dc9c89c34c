// Copies go in the widest unit that every address and length allows.
#pragma once

#include "core/portable.h"

namespace jx::all_gather {

// Returns `body(Unit{})`. Pass the lengths in bytes and the addresses, all or-ed together.
template <class Body>
auto WithUnit(uintptr_t alignment, Body body) {
  if (alignment % sizeof(Vector) == 0) return body(Vector{});
  if (alignment % sizeof(uint32_t) == 0) return body(uint32_t{});
  return body(uint16_t{});
}

}  // namespace jx::all_gather
