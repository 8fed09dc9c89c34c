#include "cuda/count_run.h"
#include "cuda/launch.h"

namespace jx::cuda {

// An even number keeps the banks in turn. A bank's old handshakes are two launches behind, and no
// multiple of four can bring the epoch round to theirs.
constexpr uint64_t kEpochsInRun = 4;

__global__ void SkipEpochs(const __grid_constant__ Peers peers) {
  if (peers.control->state == peers.generation) peers.control->clock += kEpochsInRun << 32;
}

void CountRun(int64_t key, int ordinal, CUstream stream) {
  const std::shared_ptr<Member> member = Member::Find(key, ordinal);
  if (!member) return;
  const GroupView& view = *member->view();
  std::lock_guard lock(member->launching);
  Launch<SkipEpochs>({{member->device(), &view, view.peers}, stream}, {1, 1}, view.peers);
}

}  // namespace jx::cuda
