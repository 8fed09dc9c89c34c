// What the core asks of a back end. Kernels are templates over a `Block`: a type with static
// members only, which stands for the threads that run together. A GPU's is a thread block of whole
// warps. The CPU's grid is one block of one thread.
//
// core/logits/block.h and core/kv/block.h add what those families need.
#pragma once

#include <concepts>

#include "core/number.h"

namespace jx {

template <class B>
concept HasThreads = requires(bool vote, float value, float (*combine)(float, float)) {
  { +B::kLanes } -> std::same_as<int>;    // Threads in a warp.
  { B::Thread() } -> std::same_as<int>;   // This thread's index in the block,
  { B::Threads() } -> std::same_as<int>;  // and their number.
  { B::Index() } -> std::same_as<int>;    // This block's index in the grid,
  { B::Count() } -> std::same_as<int>;    // and their number.

  B::Sync();                               // A barrier.
  { B::All(vote) } -> std::same_as<bool>;  // A barrier that tells whether all voted true.
  // Of any plain struct of whole words. Every lane gets the result, with the same bits if `combine`
  // is commutative.
  { B::WarpReduce(value, combine) } -> std::same_as<float>;
  // The same over the block. It is a barrier, and may be called back to back.
  { B::Reduce(value, combine) } -> std::same_as<float>;
};

// Accesses to memory that other ranks or the host may touch. docs/internals/protocols.md relies on
// their ordering and scope, which a back end may only strengthen.
template <class B>
concept HasOrderedMemory = requires(uint32_t* word, uint64_t* wide, Vector* vector, bool wanted) {
  // Relaxed, at system scope.
  { B::Load(word) } -> std::same_as<uint32_t>;
  { B::Load(wide) } -> std::same_as<uint64_t>;
  B::Store(word, *word);
  B::Store(wide, *wide);
  // The same for each word of a vector, if it is wanted. The vector as a whole is not atomic.
  B::LoadIf(wanted, vector, *vector);
  B::StoreIf(wanted, vector, *vector);

  // Ordered, at system scope.
  { B::LoadAcquire(word) } -> std::same_as<uint32_t>;
  B::StoreRelease(word, *word);
  { B::CompareAndSwap(word, *word, *word) } -> std::same_as<bool>;  // Acquires and releases.
  B::Fence();                                                       // Sequentially consistent.

  // On this rank's own memory.
  B::AddRelaxed(wide, *wide);
  // A value from some time since the launch began.
  { B::LoadSinceLaunch(word) } -> std::same_as<uint32_t>;
  { B::LoadSinceLaunch(wide) } -> std::same_as<uint64_t>;
};

// These change speed alone.
template <class B>
concept HasMemoryHints = requires(Vector* vector) {
  // Plain accesses, to memory that is not touched again soon.
  { B::LoadOnce(vector) } -> std::same_as<Vector>;
  B::StoreOnce(vector, *vector);
  // The same address, which the compiler then keeps instead of working it out at each use.
  { B::Opaque(vector) } -> std::same_as<Vector*>;
};

template <class B>
concept CanWait = requires(uint32_t spins) {
  { B::Now() } -> std::same_as<uint64_t>;    // In nanoseconds.
  { B::Spin(spins) } -> std::same_as<bool>;  // A turn of a wait. False when the clock is due,
  { +B::kSpins } -> std::same_as<uint32_t>;  // which is once in so many turns.
  // With `kWaitsWhole`, whether all voted true of the lanes that happen to be here together, and
  // otherwise this lane's vote. It waits for no other lane.
  { +B::kWaitsWhole } -> std::same_as<int>;
  { B::AllHere(true) } -> std::same_as<bool>;
};

template <class B>
concept HasArithmetic = requires(float x) {
  // Each float format, with this back end's conversions.
  requires NumberLike<typename B::template Number<Float32>>;
  requires NumberLike<typename B::template Number<BFloat16>>;
  requires NumberLike<typename B::template Number<Float16>>;
  // Two fp8 values, the first in the low bits. It rounds to nearest even and saturates.
  { B::ToE4m3(x, x) } -> std::same_as<uint32_t>;
  // The last bits of these three may differ between back ends.
  { B::MultiplyAdd(x, x, x) } -> std::same_as<float>;
  { B::InverseSqrt(x) } -> std::same_as<float>;
  { B::OverOnePlusExp(x, x) } -> std::same_as<float>;  // x / (1 + exp(y))
};

template <class B>
concept BlockLike =
    HasThreads<B> && HasOrderedMemory<B> && HasMemoryHints<B> && CanWait<B> && HasArithmetic<B>;

}  // namespace jx
