// The little that code compiled for both back ends needs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

// JX_HOST_DEVICE runs on the host and in kernels; JX_DEVICE and JX_COLD only in kernels.
#ifdef __CUDACC__
#define JX_HOST_DEVICE __host__ __device__ __forceinline__
#define JX_DEVICE __device__ __forceinline__
#define JX_COLD __device__ __noinline__
#else
#define JX_HOST_DEVICE inline
#define JX_DEVICE inline
#define JX_COLD [[gnu::noinline]]
#endif

#ifdef __CUDA_ARCH__
#define JX_UNROLL _Pragma("unroll")
#define JX_NO_UNROLL _Pragma("unroll 1")
#else
#define JX_UNROLL
#define JX_NO_UNROLL
#endif

namespace jx {

// The unit of every fast memory access.
struct alignas(16) Vector {
  uint32_t words[4];
};

template <class To, class From>
JX_HOST_DEVICE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
JX_HOST_DEVICE constexpr T Min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
JX_HOST_DEVICE constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

template <class T, class U>
JX_HOST_DEVICE constexpr T CeilDiv(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
JX_HOST_DEVICE constexpr T RoundUp(T value, U multiple) {
  return CeilDiv(value, multiple) * multiple;
}

JX_HOST_DEVICE bool IsAligned(const void* address, size_t bytes = sizeof(Vector)) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

}  // namespace jx
