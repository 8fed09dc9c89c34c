// One local device's part in one group. Handlers find it by the group's key and their device.
#pragma once

#include <optional>

#include "core/device.h"

namespace jx {

using Segments = std::vector<std::shared_ptr<Segment>>;

struct Membership {
  int64_t key;
  int rank;
  std::vector<int> ordinals;  // Of each rank's device, or -1 for one in another process.
  Segments buffers;           // Each rank's.
  Segments attachments;       // Whatever else the group's ops need to reach.
  double timeout;             // In seconds.
  int multiprocessors;        // The fewest that any rank has.
};

// All that a member's launches are made from. It owns no memory, so a CUDA site can keep it after
// the group has closed.
struct Reach {
  Peers peers;
  int multiprocessors;
  std::vector<std::byte*> attachments;

  Peers For(uint64_t call) const {
    Peers of_call = peers;
    of_call.call = call;
    return of_call;
  }
};

class Member {
 public:
  Member(Device& device, Membership membership);
  Member(const Member&) = delete;
  virtual ~Member();

  // Clears the buffer and makes the member visible to handlers.
  static void Open(const std::shared_ptr<Member>& member);
  // Null once it has closed, or if the device is not in the group.
  static std::shared_ptr<Member> Find(int64_t key, int ordinal);

  // Waits until no call is running or queued here.
  virtual void Drain() { device_.Synchronize(); }
  // Returns to the first epoch. No rank of the group may be in a call.
  void Reset();
  // From here on calls fail without touching any buffer.
  virtual void Close();

  // Fails the member from the host.
  void Fail(const Failure& failure);
  std::optional<Failure> failure() const;

  // Tells the ranks in other processes that this one's next step is `call`, which is none of
  // theirs, so that they do not wait for it. No call may be running here.
  void Announce(uint64_t call);
  // Fails the next wait of this rank, or the present one, because `peer` has died.
  void Mourn(int peer);

  Device& device() const { return device_; }
  const Membership& membership() const { return membership_; }
  const std::shared_ptr<const Reach>& reach() const { return reach_; }

  // Held while a call is launched, so that two threads do not mix their kernels.
  std::mutex launching;

 private:
  Device& device_;
  const Membership membership_;
  const std::shared_ptr<Segment> report_;
  Peers peers_;
  std::shared_ptr<const Reach> reach_;
  mutable std::mutex mutex_;
  std::optional<Failure> host_failure_;
};

}  // namespace jx
