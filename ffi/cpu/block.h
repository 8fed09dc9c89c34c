// How shared kernel code runs on the CPU: as a grid of one block of one thread.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "core/op.h"

namespace jx::cpu {

using Context = Caller;

struct Block {
  static constexpr int kLanes = 1;        // Threads in a warp.
  static constexpr uint32_t kSpins = 16;  // Between two looks at the clock.

  static int Thread() { return 0; }
  static int Threads() { return 1; }
  static int Index() { return 0; }
  static int Count() { return 1; }

  static void Sync() {}
  static bool All(bool vote) { return vote; }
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
  static Vector Load(const Vector* from) {
    const uint32_t* words = from->words;
    return {Load(words), Load(words + 1), Load(words + 2), Load(words + 3)};
  }
  static void Store(Vector* to, const Vector& value) {
    for (int i = 0; i < 4; i++) Store(to->words + i, value.words[i]);
  }
  static void LoadIf(bool wanted, const Vector* from, Vector& value) {
    if (wanted) value = Load(from);
  }
  static void StoreIf(bool wanted, Vector* to, const Vector& value) {
    if (wanted) Store(to, value);
  }
  template <class T>
  static T* Opaque(T* address) {
    return address;
  }
  template <class T>
  static T LoadSinceLaunch(const T* from) {
    return Load(from);
  }
  static void AddRelaxed(uint64_t* to, uint64_t value) { std::atomic_ref(*to) += value; }
  template <class T>
  static T LoadAcquire(const T* from) {
    return Load(from);
  }
  template <class T>
  static void StoreRelease(T* to, T value) {
    Store(to, value);
  }
  template <class T>
  static bool CompareAndSwap(T* at, T expected, T desired) {
    return std::atomic_ref(*at).compare_exchange_strong(expected, desired);
  }
  static void Fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }

  static uint64_t Now() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  // One turn of a wait. False when it is time to look at the clock. Ranks often outnumber cores,
  // so a waiter gives up its core at once, and sleeps when the wait is a long one.
  static bool Spin(uint32_t spins) {
    constexpr uint32_t kYields = 2048;
    if (spins < kYields) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    return spins % kSpins != 0;
  }
};

}  // namespace jx::cpu
