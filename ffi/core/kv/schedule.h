// From the "copies" setting of a call to the `CopyDescriptor`s that this rank runs.
#pragma once

#include <optional>

#include "core/kv/copy_descriptor.h"
#include "core/op.h"

namespace jx::kv {

// `in_buffer` is the end that lies in the link's buffer, if any does. A contiguous run of at least
// `long_run` bytes becomes a single access, for a back end that has memcpy.
std::vector<CopyDescriptor> Schedule(const Call& call, const Caller& caller, const Work* work,
                                     std::optional<End> in_buffer, int64_t long_run);

}  // namespace jx::kv
