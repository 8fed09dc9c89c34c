#include "core/kv/gates.h"

#include <map>

#include "core/member.h"

namespace jx::kv {
namespace {

// Never destroyed: XLA's threads may outlive static destructors.
auto& mutex = *new std::mutex;
auto& workspaces_of = *new std::map<int64_t, std::vector<int64_t>>;

}  // namespace

Gates Gates::Of(int64_t link, int ordinal) {
  Gates gates{};
  std::lock_guard lock(mutex);
  const auto found = workspaces_of.find(link);
  if (found == workspaces_of.end()) return gates;
  for (int64_t key : found->second) {
    const std::shared_ptr<Member> member = Member::Find(key, ordinal);
    if (!member) continue;
    const Peers& peers = member->view()->peers;
    gates.states[gates.count] = &peers.control->state;
    gates.failed[gates.count++] = peers.generation + 1;
  }
  return gates;
}

void Gates::Set(int64_t link, const int64_t* workspaces, size_t count) {
  if (count > kMaxGates) {
    throw std::invalid_argument("programs that send on one link can use at most " +
                                std::to_string(kMaxGates) +
                                " open workspaces in all. Close those that are no longer needed.");
  }
  std::lock_guard lock(mutex);
  workspaces_of.erase(link);
  if (count) workspaces_of[link] = {workspaces, workspaces + count};
}

}  // namespace jx::kv
