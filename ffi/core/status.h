// What became of a call that reports its own mistakes. `jax_ext.Status` documents each.
#pragma once

#include <cstdint>

namespace jx {

enum Status : int32_t {
  kOk,
  kNotReady,
  kTimeout,
  kEvicted,
  kFull,
  kTooLarge,
  kDuplicate,
  kBadIndex,
  kBroken,
  kCancelled,
};

}  // namespace jx
