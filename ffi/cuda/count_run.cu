#include "cuda/count_run.h"
#include "cuda/launch.h"

namespace jx::cuda {

__global__ void BeginRun(const __grid_constant__ Peers peers) {
  if (peers.control->state == peers.generation) peers.control->clock += uint64_t(1) << 48;
}

void CountRun(int64_t key, int ordinal, CUstream stream) {
  const std::shared_ptr<Member> member = Member::Find(key, ordinal);
  if (!member) return;
  const GroupView& view = *member->view();
  std::lock_guard lock(member->launching);
  Launch<BeginRun>({{member->device(), &view, view.peers}, stream}, {1, 1}, view.peers);
}

}  // namespace jx::cuda
