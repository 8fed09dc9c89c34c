// The one time that an op's CUDA handler waits.
//
// Loading a program blocks behind a kernel that is waiting, and can hold up the very launch that
// the kernel waits for. So on a site's first run, the ranks of a group that are in this process
// meet before they launch, when all have loaded the program, and again after, before any goes on
// to load what follows.
#pragma once

#include <map>

#include "cuda/launch.h"

namespace jx::cuda {

class FirstRun {
 public:
  enum Stage { kBeforeLaunch = 1, kAfterLaunch = 2 };

  // Returns once every local rank has reached `stage`, or the group has failed. If a rank does not
  // come within the group's timeout, it returns the failure.
  std::optional<Failure> Meet(Stage stage, const Member& member, uint64_t call);

 private:
  std::map<int, int> reached_;  // The stage of each device. Guarded by the lobby's mutex.
};

// Fails the rank and raises the alarm, in the stream's order.
void LaunchFailure(const Context& context, const Failure& failure);

}  // namespace jx::cuda
