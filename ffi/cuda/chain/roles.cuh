// The warp roles of the chain's kernel, each as the `Block` that the core's code runs on.
#pragma once

#include <functional>

#include "cuda/block.cuh"

namespace jx::chain {

inline constexpr int kConsumerWarps = 16, kConsumerThreads = kConsumerWarps * 32;
inline constexpr int kWeightWarp = kConsumerWarps, kInputWarp = kWeightWarp + 1;
inline constexpr int kThreads = (kInputWarp + 1) * 32;

// The four warpgroups that multiply, and run every epilogue. They have a named barrier.
struct Consumers : cuda::WholeWarps {
  static JX_DEVICE int Threads() { return kConsumerThreads; }
  static JX_DEVICE void Sync() { cuda::ptx::NamedBarrier(1, kConsumerThreads); }
  static JX_DEVICE bool All(bool vote) {
    uint32_t all;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.and.pred p, 1, %2, p;"
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(all)
        : "r"(uint32_t(vote)), "n"(kConsumerThreads)
        : "memory");
    return all;
  }
};

// The thread that loads each stage's input. It only waits: to `Exchange` it looks like a thread
// that has no part in the handshake.
struct InputLoader : Consumers {
  static JX_DEVICE int Thread() { return 0; }
};

// The block's one barrier. Each role reaches it from its own branch.
JX_DEVICE void SyncAllRoles() { cuda::ptx::NamedBarrier(0, kThreads); }

// Across a chunk of 32 vectors, and then across the chunks: the order of `all_reduce_norm`.
using ChunkSums = float[2][2 * kConsumerWarps];

// The consumer threads that hold one row: 2^shift warps, with up to two vectors a thread. Short
// rows leave room for several teams, which all pass the same barriers.
class RowTeam {
 public:
  static constexpr int kVectors = 2;

  // `vectors` is 0 for a team that has no row. Reductions use the two sets of `sums` in turn.
  JX_DEVICE RowTeam(ChunkSums& sums, int& turn, uint32_t thread, int shift, int vectors)
      : sums_(sums),
        turn_(turn),
        first_warp_(thread / 32 >> shift << shift),
        v_(thread - 32 * first_warp_),
        vectors_(vectors) {}

  template <class Body>
  JX_DEVICE void ForEach(Body body) const {
    if (v_ >= vectors_) return;
    body(0, v_);
    if (v_ + kConsumerThreads < vectors_) body(1, v_ + kConsumerThreads);
  }

  template <class Term>
  JX_DEVICE float Sum(Term term) const {
    auto across_warp = [](float x) { return Consumers::WarpReduce(x, std::plus<float>()); };
    const int lane = v_ % 32u, warp = first_warp_ + v_ / 32u;
    float terms[kVectors] = {}, *sums = sums_[turn_ ^= 1];
    ForEach([&](int k, int v) { terms[k] = term(k, v); });
    sums[warp] = across_warp(terms[0]);
    if (vectors_ > kConsumerThreads) sums[kConsumerWarps + warp] = across_warp(terms[1]);
    Consumers::Sync();
    return across_warp(32 * lane < vectors_ ? sums[first_warp_ + lane] : 0.0f);
  }

 private:
  ChunkSums& sums_;
  int& turn_;
  const int first_warp_, v_, vectors_;
};

}  // namespace jx::chain
