// One array of a custom call, with no XLA types.
#pragma once

#include <span>
#include <stdexcept>
#include <string_view>

#include "core/number.h"

namespace jx {

// The types that a signature can name. An op that only moves bytes takes `kOther` too.
enum class DType {
  kOther,
  kFloat32,
  kBFloat16,
  kFloat16,
  kInt32,
  kUint32,
  kInt8,
  kE4M3,
  kE8M0,
  kE2M1
};

// NumPy's, in the same order.
inline constexpr std::string_view kDTypeNames[] = {
    "",       "float32", "bfloat16",      "float16",        "int32",
    "uint32", "int8",    "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn"};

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
  size_t count() const {
    size_t product = 1;
    for (int64_t dim : dims) product *= dim;
    return product;
  }
  size_t nbytes() const { return count() * itemsize; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

}  // namespace jx
