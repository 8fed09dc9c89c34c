// The all-gather, for the ops that are built on it.
#pragma once

#include "cpu/block.h"

namespace jx::cpu {

// Joins the ranks' rows of `shard`. The columns for which `whole` has no room are dropped.
void AllGather(const Buffer& shard, const Buffer& whole, const Context& context);

}  // namespace jx::cpu
