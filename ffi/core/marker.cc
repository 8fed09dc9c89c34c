#include "core/marker.h"

#include <algorithm>

#include "core/rendezvous.h"

namespace jx {
namespace {

Marker::Step StepNamed(std::string_view name) {
  static constexpr std::string_view kNames[] = {"pass", "reset", "close", "start", "place"};
  const auto found = std::ranges::find(kNames, name);
  if (found == std::end(kNames)) throw std::invalid_argument("a marker has an unknown step");
  return Marker::Step(found - kNames);
}

}  // namespace

MarkerHooks& MarkerHooks::Get() {
  static auto& hooks = *new MarkerHooks;  // Never destroyed: it holds Python objects.
  return hooks;
}

Marker::Marker(const Attributes& attributes)
    : step(StepNamed(attributes.Text("step"))),
      key(attributes.Integer("key")),
      devices_(attributes.Integers("devices")),
      raises_(attributes.Has("raises")),
      places_(attributes.Has("places") ? attributes.Integers("places") : std::vector<int64_t>()),
      placed_(places_.empty()) {}

int Marker::devices() const {
  return devices_.at(devices_.size() == 1 ? 0 : MarkerHooks::Get().process);
}

std::string Marker::Decide(int ordinal) const {
  if (!Member::Find(key, ordinal)) return MarkerHooks::Get().explain(key, ordinal, {});
  const auto failed = Member::FirstFailure(key);
  return failed ? MarkerHooks::Get().explain(key, failed->first, failed->second) : "";
}

void Marker::Admit(int64_t run, int ordinal) {
  if (!raises_) return;
  std::lock_guard lock(mutex_);
  Decision& decision = decisions_[run];
  if (decision.devices++ == 0) decision.error = Decide(ordinal);
  const std::string error = decision.error;
  if (decision.devices == devices()) decisions_.erase(run);
  if (!error.empty()) throw std::runtime_error(error);
}

void Marker::CheckPlacement(int64_t run, int ordinal, const std::function<int()>& partition) {
  if (placed_) return;
  using Entry = std::pair<int, int>;
  const auto own = std::make_shared<Entry>(ordinal, step == kPlace ? partition() : -1);
  const auto entries = Rendezvous({run, &placed_}, devices(), kStartPatience, own);
  MarkerHooks::Partitions partitions{*own};
  for (const auto& entry : entries) partitions.insert(*static_cast<Entry*>(entry.get()));
  const bool all = !entries.empty();
  const std::string error = MarkerHooks::Get().check_placement(key, places_, partitions, all);
  if (!error.empty()) throw std::runtime_error(error);
  if (all) placed_ = true;
}

}  // namespace jx
