#include "core/marker.h"

#include <algorithm>
#include <shared_mutex>

#include "core/rendezvous.h"

namespace jx {
namespace {

auto& hooks_in_use = *new std::shared_mutex;
bool has_retired = false;

Marker::Step StepNamed(std::string_view name) {
  static constexpr std::string_view kNames[] = {"pass", "reset", "close", "start", "count"};
  const auto found = std::ranges::find(kNames, name);
  if (found == std::end(kNames)) throw std::invalid_argument("a marker has an unknown step");
  return Marker::Step(found - kNames);
}

}  // namespace

MarkerHooks& MarkerHooks::Get() {
  static auto& hooks = *new MarkerHooks;  // Never destroyed: it holds Python objects.
  return hooks;
}

void MarkerHooks::Retire() {
  std::unique_lock lock(hooks_in_use);
  has_retired = true;
}

Marker::Marker(const Attributes& attributes)
    : step(StepNamed(attributes.Text("step"))),
      key(attributes.Integer("key")),
      program(attributes.Has("program") ? attributes.Integer("program") : 0),
      devices_(attributes.Integers("devices")),
      raises_(attributes.Has("raises")),
      places_(attributes.Has("places") ? attributes.Integers("places") : std::vector<int64_t>()),
      placed_(places_.empty()) {}

int Marker::devices() const {
  return devices_.at(devices_.size() == 1 ? 0 : MarkerHooks::Get().process);
}

std::string Marker::Decide(int ordinal) const {
  const bool is_open = Member::Find(key, ordinal) != nullptr;
  const auto failed = is_open ? Member::FirstFailure(key) : std::nullopt;
  if (is_open && !failed) return "";
  std::shared_lock lock(hooks_in_use);
  if (has_retired) return "the process is exiting";
  const auto& explain = MarkerHooks::Get().explain;
  return failed ? explain(key, failed->first, failed->second) : explain(key, ordinal, {});
}

void Marker::Admit(int64_t run, int ordinal) {
  if (!raises_) return;
  const std::unique_lock lock = LockSpinning(mutex_);
  Decision& decision = decisions_[run];
  if (decision.devices++ == 0) decision.error = Decide(ordinal);
  const std::string error = decision.error;
  if (decision.devices == devices()) decisions_.erase(run);
  if (!error.empty()) throw std::runtime_error(error);
}

void Marker::CheckPlacement(int64_t run, int ordinal, const std::function<int()>& partition) {
  if (placed_) return;
  using Entry = std::pair<int, int>;
  const auto own = std::make_shared<Entry>(ordinal, partition());
  const auto entries = Rendezvous({run, &placed_}, devices(), kStartPatience, own);
  MarkerHooks::Partitions partitions{*own};
  for (const auto& entry : entries) partitions.insert(*static_cast<Entry*>(entry.get()));
  const bool all = !entries.empty();
  std::shared_lock lock(hooks_in_use);
  if (has_retired) return;
  const std::string error = MarkerHooks::Get().check_placement(key, places_, partitions, all);
  if (!error.empty()) throw std::runtime_error(error);
  if (all) placed_ = true;
}

}  // namespace jx
