// What an op sees of one custom call: named buffers and named settings, with no XLA types.
#pragma once

#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "core/number.h"

namespace jx {

enum class DType { kOther, kFloat32, kBFloat16, kFloat16 };

// Returns `body(T{})` for the float type that `dtype` names.
template <class Body>
auto WithFloatType(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(Float32{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  if (dtype == DType::kFloat16) return body(Float16{});
  throw std::invalid_argument("expected float32, bfloat16 or float16");
}

// A dense row-major array. One that the call does not have is false, and its `data` is null.
struct Buffer {
  std::byte* data = nullptr;
  DType dtype = DType::kOther;
  size_t itemsize = 0;
  std::span<const int64_t> dims;

  explicit operator bool() const { return itemsize != 0; }
  size_t count() const;
  size_t nbytes() const { return count() * itemsize; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

// The static half of a call, written by `jax_ext._primitive.op` as "name=value;name=value".
// Asking for a setting that is missing or malformed throws.
class Settings {
 public:
  explicit Settings(std::string_view text);

  bool Has(std::string_view name) const { return values_.contains(name); }
  const std::string& Text(std::string_view name) const;
  int64_t Int(std::string_view name) const;
  double Float(std::string_view name) const;
  std::vector<int64_t> Ints(std::string_view name) const;
  std::vector<std::string> Texts(std::string_view name) const;

 private:
  std::map<std::string, std::string, std::less<>> values_;
};

// A call's buffers on one side, in order. A list of arrays repeats its name.
struct Buffers {
  std::span<const std::string> names;
  std::vector<Buffer> buffers;

  Buffer operator[](std::string_view name) const;
  std::vector<Buffer> List(std::string_view name) const;
};

struct Call {
  const Settings& settings;
  Buffers in, out;
};

}  // namespace jx
