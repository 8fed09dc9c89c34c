#include "core/signature.h"

#include "core/settings.h"

namespace jx {

const Signature& Signature::Named(std::string_view name) {
  for (const Signature* op : All()) {
    if (op->name == name) return *op;
  }
  throw std::invalid_argument("there is no such op");
}

OpSet::OpSet(const Signature& op) {
  if (op.index >= 64) throw std::length_error("an OpSet has room for 64 ops");
  bits = uint64_t(1) << op.index;
}

std::vector<std::string> Types::Names() const {
  std::vector<std::string> names;
  for (size_t i = 1; i < std::size(kDTypeNames); i++) {
    if (Lists(DType(i))) names.emplace_back(kDTypeNames[i]);
  }
  return names;
}

const Form* BufferName::In(const Signature& op) const {
  for (const Form& form : forms) {
    if (form.ops.Has(op)) return &form;
  }
  return nullptr;
}

std::string BufferName::Title() const {
  return (role == Role::kOperand ? "the operand " : "the result ") + name;
}

SettingValue SettingName::Parse(std::string_view text) const {
  if (!words.empty()) {
    std::vector<std::string> allowed;
    for (const auto& [word, value] : words) {
      if (word == text) return value;
      allowed.push_back(word);
    }
    throw std::invalid_argument(Title() + " must be " + Either(allowed) + ", not '" +
                                std::string(text) + "'");
  }
  if (std::holds_alternative<int64_t>(type)) return ParseInt(name, text);
  if (std::holds_alternative<double>(type)) return ParseFloat(name, text);
  std::vector<int64_t> values;
  for (std::string_view part : Split(text, ',')) values.push_back(ParseInt(name, part));
  return values;
}

}  // namespace jx
