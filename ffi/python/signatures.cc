// The ops' signatures, and the check that a handler would make of a call.
#include <nanobind/stl/map.h>
#include <nanobind/stl/variant.h>

#include <algorithm>

#include "core/all_gather/signature.h"
#include "core/all_reduce/signature.h"
#include "core/call.h"
#include "core/failure/signature.h"
#include "core/kv/signature.h"
#include "core/logits/signature.h"
#include "python/bindings.h"

namespace jx {
namespace {

// Its name, its dtype's name and size, and its shape.
using Array = std::tuple<std::string, std::string, size_t, std::vector<int64_t>>;

DType DTypeNamed(std::string_view name) {
  const auto found = std::ranges::find(kDTypeNames, name);
  return found == std::end(kDTypeNames) ? DType::kOther : DType(found - kDTypeNames);
}

void Check(const Signature& op, bool in_group, const Settings& settings,
           const std::vector<Array>& operands,
           const std::optional<std::vector<Array>>& results) try {
  Binding binding(op, in_group ? kInGroup : kLocal, settings);
  std::vector<Buffer> buffers;
  auto add = [&](Role role, const std::vector<Array>& arrays) {
    std::vector<std::string_view> names;
    for (const auto& [name, dtype, itemsize, shape] : arrays) {
      names.push_back(name);
      buffers.push_back({nullptr, DTypeNamed(dtype), itemsize, shape});
    }
    binding.Add(role, names);
  };
  add(Role::kOperand, operands);
  if (results) add(Role::kResult, *results);
  binding.Check(buffers);
} catch (const std::invalid_argument& error) {
  throw nb::type_error(("jax_ext." + op.name + ": " + error.what()).c_str());
}

template <Role kRole>
std::map<std::string, Form> Forms(const Signature& op) {
  std::map<std::string, Form> forms;
  for (const BufferName* buffer : BufferName::All()) {
    if (buffer->role == kRole && buffer->In(op)) forms[buffer->name] = *buffer->In(op);
  }
  return forms;
}

std::map<std::string, std::vector<std::string>> Words(const Signature& op) {
  std::map<std::string, std::vector<std::string>> settings;
  for (const SettingName* setting : SettingName::All()) {
    if (!setting->ops.Has(op)) continue;
    std::vector<std::string>& words = settings[setting->name];
    for (const auto& word : setting->words) words.push_back(word.first);
  }
  return settings;
}

}  // namespace

void BindSignatures(nb::module_& m) {
  nb::class_<Form>(m, "Form")
      .def_prop_ro("dtypes", [](Form& f) { return f.types.Names(); })
      .def_prop_ro(
          "like",
          [](Form& f) { return f.types.like ? std::optional(f.types.like->name) : std::nullopt; })
      .def_prop_ro("in_place", [](Form& f) { return bool(f.traits & kInPlace); });

  nb::class_<Signature>(m, "Signature")
      .def_prop_ro("name", [](Signature& op) { return op.name; })
      .def_prop_ro("operands", Forms<Role::kOperand>, nb::rv_policy::move)
      .def_prop_ro("results", Forms<Role::kResult>, nb::rv_policy::move)
      .def_prop_ro("settings", Words)
      .def("check", Check, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());

  nb::dict signatures;
  for (const Signature* op : Signature::All()) {
    signatures[op->name.c_str()] = nb::cast(op, nb::rv_policy::reference);
  }
  m.attr("signatures") = signatures;
}

}  // namespace jx
