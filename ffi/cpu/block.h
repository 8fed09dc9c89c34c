// The CPU's block: one thread, in a grid of one. core/block.h explains each member.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "core/block.h"
#include "core/op.h"
#include "cpu/number.h"

namespace jx::cpu {

using Context = Caller;

struct Block {
  static constexpr int kLanes = 1;
  static constexpr uint32_t kSpins = 16;

  static int Thread() { return 0; }
  static int Threads() { return 1; }
  static int Index() { return 0; }
  static int Count() { return 1; }

  static void Sync() {}
  static bool All(bool vote) { return vote; }
  static constexpr bool kWaitsWhole = false;
  static bool AllHere(bool vote) { return vote; }
  template <class T, class Combine>
  static T WarpReduce(T value, Combine) {
    return value;
  }
  template <class T, class Combine>
  static T Reduce(T value, Combine) {
    return value;
  }

  // There is no kernel boundary here to order one launch's accesses before the next one's, so
  // even plain loads acquire and plain stores release.
  template <class T>
  static T Load(const T* from) {
    return std::atomic_ref(*const_cast<T*>(from)).load(std::memory_order_acquire);
  }
  template <class T>
  static void Store(T* to, T value) {
    std::atomic_ref(*to).store(value, std::memory_order_release);
  }
  static void LoadIf(bool wanted, const Vector* from, Vector& value) {
    const uint32_t* words = from->words;
    if (wanted) value = {Load(words), Load(words + 1), Load(words + 2), Load(words + 3)};
  }
  static void StoreIf(bool wanted, Vector* to, const Vector& value) {
    if (!wanted) return;
    for (int i = 0; i < 4; i++) Store(to->words + i, value.words[i]);
  }
  static uint32_t LoadAcquire(const uint32_t* from) { return Load(from); }
  static void StoreRelease(uint32_t* to, uint32_t value) { Store(to, value); }
  static bool CompareAndSwap(uint32_t* at, uint32_t expected, uint32_t desired) {
    return std::atomic_ref(*at).compare_exchange_strong(expected, desired);
  }
  static void Fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
  static void AddRelaxed(uint64_t* to, uint64_t value) { std::atomic_ref(*to) += value; }
  template <class T>
  static T LoadSinceLaunch(const T* from) {
    return Load(from);
  }

  template <class T>
  static T LoadOnce(const T* from) {
    return *from;
  }
  template <class T>
  static void StoreOnce(T* to, const T& value) {
    *to = value;
  }
  template <class T>
  static T* Opaque(T* address) {
    return address;
  }

  static uint64_t Now() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  // Ranks often outnumber cores, so a waiter gives up its core at once, and sleeps when the wait is
  // a long one.
  static bool Spin(uint32_t spins) {
    constexpr uint32_t kYields = 2048;
    if (spins < kYields) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    return spins % kSpins != 0;
  }

  template <class Format>
  using Number = cpu::Number<Format>;
  static uint32_t ToE4m3(float first, float second) {
    auto one = [](float value) {
      uint32_t sign = BitCast<uint32_t>(value) >> 31 << 7;
      return value != value ? 0x7f : sign | NarrowMagnitude<3, 7>(Min(fabsf(value), 448.0f));
    };
    return one(first) | one(second) << 8;
  }
  // Not fused, because fmaf is a library call here.
  static float MultiplyAdd(float a, float b, float c) { return c + a * b; }
  static float InverseSqrt(float x) { return 1 / sqrtf(x); }
  static float OverOnePlusExp(float x, float y) { return x / (1 + expf(y)); }
};

static_assert(BlockLike<Block>);

}  // namespace jx::cpu
