#include "core/attributes.h"

#include "core/build.h"

namespace jx {
namespace {

using IntegerArray = ffi::Span<const int64_t>;

std::vector<int64_t> Copied(IntegerArray array) { return {array.begin(), array.end()}; }

}  // namespace

Attributes::Attributes(ffi::Dictionary all) : all_(all) {
  const auto build = all.get<std::string_view>("build");
  if (!build || *build != kBuild) {
    throw std::invalid_argument(
        "the program was compiled by another build of jax_ext. Compile it again.");
  }
}

std::vector<int64_t> Attributes::Integers(std::string_view name) const {
  return Copied(Get<IntegerArray>(all_, name));
}

std::vector<std::string_view> Attributes::BufferNames(std::string_view name) const {
  const auto counts = Get<ffi::Dictionary>(all_, name);
  std::vector<std::string_view> names;
  for (std::string_view each : counts) names.insert(names.end(), Get<int64_t>(counts, each), each);
  return names;
}

Settings Attributes::OpSettings() const {
  const auto given = Get<ffi::Dictionary>(all_, "settings");
  Settings settings;
  for (std::string_view name : given) {
    GivenValue& value = settings[std::string(name)];
    if (given.contains<int64_t>(name)) {
      value = Get<int64_t>(given, name);
    } else if (given.contains<double>(name)) {
      value = Get<double>(given, name);
    } else if (given.contains<std::string_view>(name)) {
      value = std::string(Get<std::string_view>(given, name));
    } else {
      value = Copied(Get<IntegerArray>(given, name));
    }
  }
  return settings;
}

}  // namespace jx
