// The CPU's block for the logits kernels. core/logits/block.h explains each member.
#pragma once

#include <bit>

#include "core/logits/warp_roles.h"
#include "cpu/block.h"

namespace jx::cpu {

struct LogitsBlock : Block {
  static int Lane() { return 0; }
  static void AwaitStats() {}
  static void Prefetch(const void*, int) {}
  static void PrefetchLine(const void*) {}

  // These have no calls or branches, so that loops over a tile become vector code.
  static float Larger(float a, float b) { return Max(a, b); }
  static float LargerOrNaN(float a, float b) { return (a != a) | (b != b) ? NaN() : Max(a, b); }
  static float Exp2(float x) {
    constexpr float kRounder = 0x1.8p23f + 127;  // A sum with it ends in a biased exponent.
    const float held = Min(Max(x, -127.0f), 127.0f), rounded = held + kRounder;
    const float rest = held - (rounded - kRounder);
    float power = 1.52527338e-5f;
    for (float term : {1.54035304e-4f, 1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f,
                       2.40226507e-1f, 6.93147181e-1f, 1.0f}) {
      power = power * rest + term;
    }
    return power * BitCast<float>(BitCast<uint32_t>(rounded) << 23);
  }
  static float Log2(float x) { return log2f(x); }
  static int BitWidth(uint64_t x) { return std::bit_width(x); }

  static uint32_t AtomicAdd(uint32_t* at, uint32_t value) { return (*at += value) - value; }
  static void AtomicMax(uint32_t* at, uint32_t value) { *at = Max(*at, value); }
  static int NeighbourSum(int value, int) { return value; }
  static logits::Key Best(logits::Key key) { return key; }
  static uint32_t Ballot(bool vote) { return vote; }
  static uint32_t WarpMax(uint32_t value) { return value; }
  static float WarpSum(float value) { return value; }
  template <int N>
  static void StoreChunkMaxima(const float (&quads)[N], float* to) {
    for (int q = 0; q < N; q += 4)
      to[q / 4] = Max(Max(quads[q], quads[q + 1]), Max(quads[q + 2], quads[q + 3]));
  }
  template <class T>
  static logits::Prefix<T> PrefixSum(T value) {
    return {0, value};
  }
};

static_assert(logits::LogitsBlockLike<LogitsBlock>);

struct WarpRoles {
  using Workers = LogitsBlock;
  using ControlWarp = LogitsBlock;
  static constexpr bool kAlone = true;

  static bool IsControlWarp() { return true; }
  static void SyncRoles() {}
};

static_assert(logits::WarpRolesLike<WarpRoles>);

}  // namespace jx::cpu
