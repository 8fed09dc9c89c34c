// A host thread as a user of one queue. In a link between hosts each job has directories of its
// own, in host memory, and such a thread stands in for the other side (jax_ext/_kv/network).
//
// A request is known by its age, which is the same in both jobs. Every method throws
// std::runtime_error if the lock cannot be had.
#pragma once

#include <map>
#include <optional>
#include <tuple>

#include "cpu/kv/host_queue.h"

namespace jx::cpu {

class HostClient {
 public:
  using Numbers = std::vector<int32_t>;
  // A request's age, its record in the table of arrivals, its slots, and their pages' positions.
  using Request = std::tuple<uint64_t, Numbers, Numbers, Numbers>;

  // `side` is the one that it stands in for.
  HostClient(HostQueue queue, int side);
  HostClient(const HostClient&) = delete;

  // It changes whenever a send or a receive ends.
  uint64_t changes() const;

  // What has changed, other than through this object, since the last survey: the requests that
  // have become ready, oldest first, the ages of those that no longer are, and the evicted ids.
  std::tuple<std::vector<Request>, std::vector<uint64_t>, Numbers> Survey();
  // Whether a request that this object knows is still ready, so that nothing has overwritten it.
  bool IsReady(uint64_t age);

  // Takes a slot for each position, or none if there is no room.
  Numbers Reserve(uint64_t age, int32_t request, const Numbers& positions);
  // Makes a reserved request ready. It is listed as an arrival if `record` is not empty.
  void Publish(uint64_t age, const Numbers& record);
  void Unlist(uint64_t age);
  void Free(uint64_t age);  // Unless a receive is reading it.

  void SetEvicted(int32_t request, bool is_evicted);
  bool Forget(int32_t request, bool cancels);  // `Directory::Forget`.

 private:
  template <class Body>
  void WithLock(Body body);

  const HostQueue queue_;
  uint64_t waited_at_ = 0, evictions_seen_ = 0;
  const kv::LockClient client_;
  std::map<uint64_t, int32_t> ready_;  // By age, the slot that has the request's record.
};

}  // namespace jx::cpu
