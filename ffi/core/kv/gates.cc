#include "core/kv/gates.h"

#include <algorithm>
#include <map>

namespace jx::kv {
namespace {

// The rest of the segment stays zero, so that each lane of a warp finds the list's end.
constexpr size_t kMaxGates = Device::kGranularity / sizeof(Gate) - 32;

struct List {
  std::vector<Gate> gates;
  std::shared_ptr<Segment> segment;  // The kernels' copy. Null until the device has a link.
};

// Never destroyed: kernels may outlive static destructors.
auto& mutex = *new std::mutex;
auto& lists = *new std::map<const Device*, List>;

}  // namespace

void AddGate(const Member& workspace) {
  Device& device = workspace.device();
  const Peers& peers = workspace.view()->peers;
  const Gate gate{peers.generation + 1, &peers.control->state};
  std::lock_guard lock(mutex);
  auto& [gates, segment] = lists[&device];
  const size_t index = std::ranges::find(gates, gate.state, &Gate::state) - gates.begin();
  if (index == kMaxGates) throw std::runtime_error("this device has too many open workspaces");
  const bool is_new = index == gates.size();
  (is_new ? gates.emplace_back() : gates[index]) = gate;
  if (!segment) return;
  // A send may be reading the list, so the word that extends it comes last.
  Gate* shown = reinterpret_cast<Gate*>(segment->address()) + index;
  if (is_new) device.Copy(&shown->state, &gate.state, sizeof gate.state);
  device.FillWords(&shown->failed, gate.failed, sizeof gate.failed, nullptr);
}

std::shared_ptr<Segment> GatesOf(Device& device) {
  std::lock_guard lock(mutex);
  auto& [gates, segment] = lists[&device];
  if (segment) return segment;
  const std::shared_ptr<Segment> made = device.Allocate(Device::kGranularity, Sharing::kNone);
  device.Fill(made->address(), 0, made->nbytes());
  if (!gates.empty()) device.Copy(made->address(), gates.data(), gates.size() * sizeof(Gate));
  return segment = made;
}

}  // namespace jx::kv
