// One local device's part in one group. Handlers find it by the group's key and their device.
#pragma once

#include <atomic>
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
  int sm_count;               // The fewest that any rank has.
};

// All that a member's launches are made from. It owns no memory, so a CUDA site can keep it after
// the group has closed.
struct GroupView {
  Peers peers;
  int sm_count;
  std::vector<std::byte*> attachments;

  Peers For(uint64_t call) const {
    Peers of_call = peers;
    of_call.call = call;
    return of_call;
  }
};

// Counts a compiled call site of a group. Without one, no call of the group can be queued.
class SiteCount {
 public:
  explicit SiteCount(int64_t key);
  SiteCount(const SiteCount&) = delete;
  ~SiteCount();

  static bool Any(int64_t key);

 private:
  const int64_t key_;
};

class Member {
 public:
  Member(Device& device, Membership membership);
  Member(const Member&) = delete;
  virtual ~Member();

  // Clears the buffer and makes the member visible to handlers.
  static void Open(const std::shared_ptr<Member>& member);
  // Null once it has closed, if the device is not in the group, and in a forked child.
  static std::shared_ptr<Member> Find(int64_t key, int ordinal);
  // The ordinal of a local member that has failed, and its failure. Another process's failure shows
  // here only after the next call, so a late process still runs the step that its peers are in.
  static std::optional<std::pair<int, Failure>> FirstFailure(int64_t key);
  // Hides a group's members from handlers if the group has no call site. False if it has one.
  static bool HideIfUnused(int64_t key);

  // Waits for the calls that handlers have taken but XLA does not order, if there can be any.
  virtual void Drain() {}
  // Returns to the first epoch. No rank of the group may be in a call meanwhile.
  virtual void Reset(Stream stream = nullptr);
  // The calls that follow on this stream fail without touching any buffer.
  void Close(Stream stream);
  // Lets go of the memory and of any thread. It has to be hidden, with no call left to run.
  virtual void Release();

  // These three touch only the mailbox, so they never wait.
  std::optional<Failure> failure() const;
  uint64_t waited_at() const;
  // Fails the present long wait of this rank, or its next, because `peer` has died. With its own
  // rank, that is an interruption.
  void Stop(int peer);

  // This rank's epoch, if a peer has begun a call in it.
  std::optional<uint32_t> AwaitedEpoch() const;
  // Tells the ranks in other processes that this one's next step is `call`, which is none of
  // theirs, so that they do not wait for it. No call may be running here.
  void Announce(uint64_t call);

  Device& device() const { return device_; }
  const Membership& membership() const { return membership_; }
  const std::shared_ptr<const GroupView>& view() const { return view_; }

  // Held while a call is launched, so that two threads do not mix their kernels.
  std::mutex launching;

 private:
  Device& device_;
  Membership membership_;
  const std::shared_ptr<Segment> mailbox_;
  std::shared_ptr<const GroupView> view_;
  std::atomic<uint32_t> resets_ = 0;  // That have been queued.
};

}  // namespace jx
