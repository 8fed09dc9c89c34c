#include "core/call.h"

#include <algorithm>

namespace jx {
namespace {

template <class Name>
[[noreturn]] void Refuse(const Name& name, const std::string& what) {
  throw std::invalid_argument(name.Title() + " " + what);
}

[[noreturn]] void RefuseUnknown(const std::string& kind, std::string_view name) {
  throw std::invalid_argument("the " + kind + " " + std::string(name) + " is unknown");
}

[[noreturn]] void RefuseType(const BufferName& name, Types types, DType given) {
  std::vector<std::string> allowed = types.Names();
  if (types.like) allowed.push_back("that of " + types.like->name);
  const std::string actual(kDTypeNames[int(given)]);
  Refuse(name, "has the wrong dtype: it must be " + Either(allowed) +
                   (actual.empty() ? "" : ", not " + actual));
}

[[noreturn]] void RefuseAxes(const BufferName& name, Axes axes, int given) {
  const std::string rest = axes.most == axes.least ? ""
                           : axes.most == INT_MAX  ? " or more"
                                                   : " to " + std::to_string(axes.most);
  Refuse(name, "has the wrong number of axes: it must have " + std::to_string(axes.least) + rest +
                   ", not " + std::to_string(given));
}

}  // namespace

Binding::Binding(const Signature& op, Scope scope, const Settings& settings)
    : op_(op), values_(SettingName::All().size()), ranges_(BufferName::All().size()) {
  if (scope != op.scope) {
    throw std::invalid_argument(scope == kLocal ? "the op needs a group" : "the op takes no group");
  }
  for (const auto& [name, given] : settings) {
    const auto found = std::ranges::find_if(SettingName::All(), [&](const SettingName* setting) {
      return setting->ops.Has(op) && setting->name == name;
    });
    if (found == SettingName::All().end()) RefuseUnknown("setting", name);
    values_[(*found)->index] = (*found)->Checked(given);
  }
  for (const SettingName* setting : SettingName::All()) {
    const bool required = setting->ops.Has(op) && !(setting->traits & kOptional);
    if (required && !settings.contains(setting->name)) Refuse(*setting, "is missing");
  }
}

void Binding::Add(Role role, const std::vector<std::string_view>& names) {
  std::vector<const BufferName*> declared;
  for (const BufferName* each : BufferName::All()) {
    if (each->role == role && each->In(op_)) declared.push_back(each);
  }
  uint32_t position = size();
  for (std::string_view name : names) {
    const auto found = std::ranges::find(declared, name, &BufferName::name);
    if (found == declared.end()) RefuseUnknown(role == Role::kOperand ? "operand" : "result", name);
    Range& range = ranges_[(*found)->index];
    if (range.count == 0) {
      range.first = position;
    } else if (!((*found)->In(op_)->traits & kList) || range.first + range.count != position) {
      Refuse(**found, "is given twice");
    }
    range.count++, position++;
  }
  for (const BufferName* each : declared) AddRules(*each, *each->In(op_));
}

void Binding::AddRules(const BufferName& name, const Form& form) {
  const Range own = ranges_[name.index];
  const Range like = form.types.like ? ranges_[form.types.like->index] : Range{};
  const bool in_place = form.traits & kInPlace;
  if (own.count == 0 && !(form.traits & kOptional)) Refuse(name, "is missing");
  if (in_place && own.count != like.count) Refuse(name, "must have as many arrays as its operand");
  for (uint32_t i = 0; i < own.count; i++) {
    rules_.push_back(
        {&name, &form, own.first + i, like.count ? int(like.first + (in_place ? i : 0)) : -1});
  }
}

void Binding::Check(std::span<const Buffer> buffers) const {
  for (const auto& [name, form, position, like] : rules_) {
    const Buffer& buffer = buffers[position];
    const bool alike = like >= 0 && buffer.dtype == buffers[like].dtype &&
                       buffer.itemsize == buffers[like].itemsize;
    if (!alike && !form->types.Lists(buffer.dtype)) RefuseType(*name, form->types, buffer.dtype);
    const int axes = buffer.dims.size();
    if (axes < form->axes.least || axes > form->axes.most) RefuseAxes(*name, form->axes, axes);
    if (form->traits & kInPlace && buffer.data != buffers[like].data && buffer.count()) {
      Refuse(*name, "must be aliased to its operand");
    }
  }
}

std::span<const Buffer> Call::List(const BufferName& name) const {
  const Binding::Range range = binding.ranges_[name.index];
  if (range.count == 0) Refuse(name, "is missing");
  return std::span(buffers).subspan(range.first, range.count);
}

const Buffer& Call::Typed(const BufferName& name, DType dtype) const {
  const Buffer& buffer = (*this)[name];
  if (buffer.dtype != dtype) RefuseType(name, Only(dtype), buffer.dtype);
  return buffer;
}

const SettingValue& Call::ValueOf(const SettingName& name) const {
  if (!Has(name)) Refuse(name, "is missing");
  return binding.values_[name.index];
}

}  // namespace jx
