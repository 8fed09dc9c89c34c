// Ends a run that a marker has refused, at the same point on every device.
//
// XLA:CPU starts a program's independent operations on several threads at once, and an error
// cancels those that have not begun. If a marker raised at once, one device could be inside a
// collective of XLA's that another then skips, and XLA would abort the process. So the marker and
// our calls are held instead. Every device then does all the work that depends on none of them, and
// the error is given when XLA's threads have gone idle.
#pragma once

#include <optional>

#include "xla/ffi/api/ffi.h"

namespace jx::cpu {

// For each of the run's `devices` local devices. `marker` completes with `error` later.
void Refuse(int64_t run, int devices, xla::ffi::Error error, xla::ffi::Promise marker);

// Lets the calls of one site through, unless their run is refused. All devices get the same answer.
class Gate {
 public:
  // If true, `call` completes with the run's error later.
  bool Holds(int64_t run, const xla::ffi::Promise& call);

 private:
  std::optional<int64_t> open_for_;  // The last run in which a device has passed.
};

}  // namespace jx::cpu
