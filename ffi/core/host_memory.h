// Host memory with no name in the file system, which another process can map by descriptor.
// A forked child does not inherit the mapping.
#pragma once

#include <unistd.h>

#include "core/device.h"

namespace jx {

class HostSegment : public Segment {
 public:
  HostSegment(size_t nbytes, Sharing sharing);
  HostSegment(size_t nbytes, const Handle& handle);
  ~HostSegment() override;

  Handle Export() override;

 private:
  HostSegment() = default;
  void Map(int descriptor, size_t nbytes);

  int descriptor_ = -1;  // Kept until it is exported.
  const pid_t process_ = getpid();
};

}  // namespace jx
