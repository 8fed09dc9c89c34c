#include "core/signature.h"

#include <charconv>

namespace jx {
namespace {

std::string Spelled(const GivenValue& given) {
  if (auto* word = std::get_if<std::string>(&given)) return *word;
  if (auto* integer = std::get_if<int64_t>(&given)) return std::to_string(*integer);
  auto* number = std::get_if<double>(&given);
  if (!number) return "a list";
  char text[32];
  return {text, std::to_chars(text, std::end(text), *number).ptr};
}

}  // namespace

std::string Either(const std::vector<std::string>& words) {
  std::string text;
  for (const std::string& word : words) text += (text.empty() ? "" : " or ") + word;
  return text;
}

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

SettingValue SettingName::Checked(const GivenValue& given) const {
  const auto* integer = std::get_if<int64_t>(&given);
  std::vector<std::string> allowed;
  if (!words.empty()) {
    for (const auto& [word, value] : words) {
      if (word == Spelled(given)) return value;
      allowed.push_back(word);
    }
  } else if (kind == kKindOf<int64_t>) {
    if (integer) return *integer;
    allowed = {"an integer"};
  } else if (kind == kKindOf<double>) {
    if (integer) return double(*integer);
    if (auto* number = std::get_if<double>(&given)) return *number;
    allowed = {"a number"};
  } else {
    if (auto* list = std::get_if<std::vector<int64_t>>(&given)) return *list;
    allowed = {"a list of integers"};
  }
  throw std::invalid_argument(Title() + " must be " + Either(allowed) + ", not '" + Spelled(given) +
                              "'");
}

}  // namespace jx
