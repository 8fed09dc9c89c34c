// The Python face of the native code, for `jax_ext._runtime` alone. Only this folder knows
// nanobind, and jax_ext/_native.pyi has the types.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/device.h"

namespace nb = nanobind;

namespace jx {

// For whatever may wait on a device or on a worker thread.
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

// These check the range. The host reaches its own memory without the device, and so never waits.
void Read(Device& device, const Segment& segment, size_t offset, void* to, size_t nbytes);
void Write(Device& device, const Segment& segment, size_t offset, const void* from, size_t nbytes);

void BindSignatures(nb::module_& m);
void BindChain(nb::module_& m);
void BindLayouts(nb::module_& m);
void BindKv(nb::module_& m);

}  // namespace jx
