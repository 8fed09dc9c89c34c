// Reads the typed attributes of a custom call, which jax_ext/_primitive/attributes.py writes.
#pragma once

#include "core/signature.h"
#include "xla/ffi/api/ffi.h"

namespace jx {

namespace ffi = xla::ffi;

// Every method throws std::invalid_argument with the name of what is missing or mistyped.
class Attributes {
 public:
  // Refuses a call that another build compiled.
  explicit Attributes(ffi::Dictionary all);

  bool Has(std::string_view name) const { return all_.contains(name); }
  int64_t Integer(std::string_view name) const { return Get<int64_t>(all_, name); }
  std::string_view Text(std::string_view name) const { return Get<std::string_view>(all_, name); }
  std::vector<int64_t> Integers(std::string_view name) const;

  // From a dictionary that says how many buffers have each name. The buffers are sorted by name.
  std::vector<std::string_view> BufferNames(std::string_view name) const;
  Settings OpSettings() const;

 private:
  template <class T>
  static T Get(const ffi::Dictionary& from, std::string_view name) {
    if (auto value = from.get<T>(name)) return *value;
    throw std::invalid_argument("the attribute " + std::string(name) +
                                " is missing or has the wrong type");
  }

  const ffi::Dictionary all_;
};

}  // namespace jx
