// What an op sees of one custom call: buffers and settings that fit its signature.
#pragma once

#include "core/signature.h"

namespace jx {

// A call site's names, resolved once against its op's signature. All of it throws
// std::invalid_argument with the name of what does not fit. The caller adds the op's.
class Binding {
 public:
  Binding(const Signature& op, Scope scope, const Settings& settings);

  // Names the next buffers: the operands, and then the results. A list repeats its name.
  void Add(Role role, const std::vector<std::string_view>& names);

  // Of each buffer that has been named: its dtype, its axes, and its address if it is in place.
  void Check(std::span<const Buffer> buffers) const;

  size_t size() const { return rules_.size(); }

 private:
  friend struct Call;

  struct Range {
    uint32_t first = 0, count = 0;
  };
  struct Rule {
    const BufferName* name;
    const Form* form;
    uint32_t position;
    int like;  // The position of the operand whose dtype it may have, or -1.
  };

  void AddRules(const BufferName& name, const Form& form);

  const Signature& op_;
  std::vector<SettingValue> values_;  // By the declaration's index.
  std::vector<Range> ranges_;         // Likewise.
  std::vector<Rule> rules_;           // As declared, so a wrong operand is blamed before its like.
};

// `[]` throws for what the call lacks. What may be absent is read with `Find`, or after `Has`.
struct Call {
  const Binding& binding;
  std::vector<Buffer> buffers;  // The operands, and then the results.

  bool Has(const BufferName& name) const { return binding.ranges_[name.index].count; }
  Buffer Find(const BufferName& name) const { return Has(name) ? (*this)[name] : Buffer{}; }
  const Buffer& operator[](const BufferName& name) const { return List(name)[0]; }
  std::span<const Buffer> List(const BufferName& name) const;

  bool Has(const SettingName& name) const { return binding.values_[name.index].index(); }
  template <class T>
  const T& operator[](const Setting<T>& name) const {
    return std::get<T>(ValueOf(name));
  }
  template <class T>
  T operator[](const Choice<T>& name) const {
    return T(std::get<int64_t>(ValueOf(name)));
  }

  // For a buffer whose dtype a setting decides.
  const Buffer& Typed(const BufferName& name, DType dtype) const;

 private:
  const SettingValue& ValueOf(const SettingName& name) const;
};

}  // namespace jx
