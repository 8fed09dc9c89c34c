// From a box of 64 x 64 weights in shared memory to the tensor cores' registers, for each way in
// which weights are stored.
//
// The weights are the instruction's 16 x 16 operand, so that as few as 8 rows of the input fill the
// other. Warp w of a warpgroup takes columns 16 w to 16 w + 15, as four fragments along K. With
// g = lane / 4 and t = lane % 4, a fragment's words hold K = 2 t and 2 t + 1 of its rows g and
// g + 8, and then the same 8 further along K.
#pragma once

#include <cuda_fp8.h>

#include "core/weight_view.h"
#include "cuda/gemm/instructions.cuh"
#include "cuda/gemm/schedule.h"
#include "cuda/number.cuh"

namespace jx::gemm {

template <class T>
inline constexpr bool kIsBFloat16 = std::is_base_of_v<BFloat16, T>;

// Where TMA puts a row's 16-byte vector, for rows of 128 and of 64 bytes.
JX_DEVICE uint32_t Swizzle128(uint32_t row, uint32_t vector) {
  return row * 128 + (vector ^ row % 8) * 16;
}
JX_DEVICE uint32_t Swizzle64(uint32_t row, uint32_t vector) {
  return row * 64 + (vector ^ row / 2 % 4) * 16;
}

// Whether a fragment's rows g and g + 8 are the warp's columns 2 g and 2 g + 1, and not g and g
// + 8.
JX_DEVICE bool IsInterleaved(const WeightView& view) {
  return view.itemsize() == 1 && !view.k_major();
}

// Weights in the input's own type.
template <bool kKMajor>
struct Native {
  static constexpr int kBoxBytes = 2 * kBox * kBox;

  static JX_DEVICE void Load(uint32_t box, uint32_t warp, uint32_t lane, Vector* a) {
    JX_UNROLL
    for (int i = 0; i < 4; i++) {
      a[i] = ptx::LoadMatrices<!kKMajor>(
          box + (kKMajor
                     ? Swizzle128(16 * warp + lane % 16, 2 * i + lane / 16)
                     : 2048 * i + Swizzle128(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2)));
    }
  }
};

// These two turn bytes 0 and 2 of a word into a pair of T, exactly.
template <class T>
struct Int8 {
  static JX_DEVICE uint32_t Widen(uint32_t bytes) {
    if constexpr (kIsBFloat16<T>) {
      // 128 plus the low seven bits, less 128, or less 256 if the sign is set.
      return T::AddPairs(Masked(bytes, 0x007f007f, 0x43004300),
                         Masked(bytes, 0x00800080, 0xc300c300));
    } else {
      // 1,024 plus the byte with its sign flipped, less 1,152.
      return T::AddPairs(Masked(bytes, 0x00ff00ff, 0x64806480), 0xe480e480);
    }
  }

  // (bytes & mask) ^ pattern. The compiler would take two instructions for two constants.
  static JX_DEVICE uint32_t Masked(uint32_t bytes, uint32_t mask, uint32_t pattern) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bytes) : "r"(mask), "r"(pattern));
    return bytes;
  }
};

template <class T>
struct E4M3 {
  static JX_DEVICE uint32_t Widen(uint32_t bytes) {
    const __half2 pair = __nv_cvt_fp8x2_to_halfraw2(__byte_perm(bytes, 0, 0x20), __NV_E4M3);
    if constexpr (!kIsBFloat16<T>) return BitCast<uint32_t>(pair);
    const float values[] = {__low2float(pair), __high2float(pair)};
    return T::Narrow(values);
  }
};

template <class Code, bool kKMajor>
struct Bytes {
  static constexpr int kBoxBytes = kBox * kBox;

  static JX_DEVICE void Load(uint32_t box, uint32_t warp, uint32_t lane, Vector* a) {
    if constexpr (kKMajor) {
      JX_UNROLL
      for (int i = 0; i < 16; i++) {
        const uint32_t pair = ptx::LoadShared16(box + Swizzle64(16 * warp + lane / 4, i / 4) +
                                                lane % 4 * 2 + i % 2 * 8 * 64 + i / 2 % 2 * 8);
        a[i / 4].words[i % 4] = Code::Widen(__byte_perm(pair, 0, 0x100));
      }
    } else {
      // Transposed as 16-bit elements, a word has two neighbouring columns of two rows of K.
      JX_UNROLL
      for (int half = 0; half < 2; half++) {
        const Vector raw = ptx::LoadMatrices<true>(box + 2048 * half + Swizzle64(lane, warp));
        JX_UNROLL
        for (int i = 0; i < 8; i++) {
          a[2 * half + i / 4].words[i % 4] = Code::Widen(raw.words[i / 2] >> i % 2 * 8);
        }
      }
    }
  }
};

// Float32 that the program casts at use. A box is two halves, cut along the contiguous axis.
template <class T, bool kKMajor>
struct Cast {
  static constexpr int kBoxBytes = 4 * kBox * kBox;

  static JX_DEVICE void Load(uint32_t box, uint32_t warp, uint32_t lane, Vector* a) {
    auto at = [&](uint32_t n, uint32_t k) {
      const uint32_t row = kKMajor ? n : k, index = kKMajor ? k : n;
      return ptx::LoadSharedFloat(box + index / 32 * (kBoxBytes / 2) +
                                  Swizzle128(row, index % 32 / 4) + index % 4 * 4);
    };
    JX_UNROLL
    for (int i = 0; i < 16; i++) {
      const uint32_t n = 16 * warp + i % 2 * 8 + lane / 4, k = i / 2 * 8 + lane % 4 * 2;
      const float pair[] = {at(n, k), at(n, k + 1)};
      a[i / 4].words[i % 4] = T::Narrow(pair);
    }
  }
};

// Calls `body(format)` with the format of a weight.
template <class T, class Body>
JX_DEVICE void WithFormat(const WeightView& view, Body body) {
  auto with_order = [&]<bool kKMajor>(std::bool_constant<kKMajor>) {
    if (view.itemsize() == 2) return body(Native<kKMajor>{});
    if (view.dtype == DType::kInt8) return body(Bytes<Int8<T>, kKMajor>{});
    if (view.dtype == DType::kE4M3) return body(Bytes<E4M3<T>, kKMajor>{});
    body(Cast<T, kKMajor>{});
  };
  view.k_major() ? with_order(std::true_type{}) : with_order(std::false_type{});
}

}  // namespace jx::gemm
