// A host thread as a user of one lane. In a link between hosts each job has directories of its own,
// in host memory, and such a thread stands in for the other side (jax_ext/_kv/relay.py).
//
// A request is known by its age. All of it throws std::runtime_error if the lock cannot be had.
#pragma once

#include <tuple>

#include "core/device.h"
#include "core/kv/lock.h"

namespace jx::cpu {

class HostParty {
 public:
  using Numbers = std::vector<int32_t>;

  // It is the target of `sources` replicas, or with none the only source.
  HostParty(std::shared_ptr<Segment> directory, std::shared_ptr<Segment> board, int lane,
            int capacity, int sources, double timeout);
  HostParty(const HostParty&) = delete;

  // As the target. Slots and their positions are listed in the order of the slots.
  uint64_t sends() const;
  // The age and id of each request that is ready, oldest first, and the newly evicted ids.
  std::pair<std::vector<std::pair<uint64_t, int32_t>>, Numbers> Survey();
  Numbers Positions(uint64_t age);  // Empty if the request has gone,
  Numbers Claim(uint64_t age);      // as are its slots.

  // As the source. It gives kDuplicate, kFull, or kOk with the age and the slots. With `evicts`,
  // the oldest requests that are ready make room, if that is enough.
  std::tuple<int32_t, uint64_t, Numbers> Reserve(int32_t request, const Numbers& positions,
                                                 bool evicts);
  void Publish(uint64_t age);
  void SetEvicted(int32_t request, bool is_evicted);

  // As either.
  void Free(uint64_t age);  // What it has claimed or reserved.
  bool Drop(int32_t request, bool even_unfinished);
  void Cancel(int32_t request);

 private:
  template <class Body>
  void WithLock(Body body);

  const std::shared_ptr<Segment> directory_, board_;
  uint64_t waited_at_ = 0, evictions_seen_ = 0;
  const kv::Party party_;
};

}  // namespace jx::cpu
