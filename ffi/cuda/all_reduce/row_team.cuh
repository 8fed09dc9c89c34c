// The threads that hold one row, a block or a cluster of blocks, and reductions over them.
//
// A sum goes across each chunk of 32 vectors, then over every 32nd chunk in order, then across
// those 32. That tree depends on the row's length alone, so a row has the same bits however the
// launch is shaped.
#pragma once

#include "cuda/block.cuh"

namespace jx {

struct TeamPlan {
  int shift;   // The team has 2^shift blocks,
  int warps;   // each with these many warps that hold vectors. One more may attend to handshakes.
  int chunks;  // In a row.
};

namespace cuda {

inline constexpr int kMaxRowChunks = 64;

// What a reduction takes and gives.
struct alignas(8) SumAndMax {
  float sum;
  uint32_t largest;
};

// A reduction is `Offer`, a block barrier and `Result`. Without `kLargest` it only adds.
// A cluster takes one row and so at most `Turns` reductions. A lone block takes any number.
template <int Vectors, bool kCluster, bool kLargest, int Turns = 3>
class RowTeam {
 public:
  static constexpr int kVectors = Vectors, kTurns = Turns, kLanes = Block::kLanes;

  struct Shared {
    SumAndMax partials[kTurns][kMaxRowChunks];
    uint64_t barriers[kTurns];
  };

  // A warp holds chunks that follow each other, which in two-shot have different owners.
  JX_DEVICE RowTeam(Shared& shared, const TeamPlan& plan) : shared_(shared), plan_(plan) {
    const int warp = Block::Warp(), block = Block::Index() & (blocks() - 1);
    first_chunk_ = warp < plan.warps ? (block * plan.warps + warp) * kVectors : kMaxRowChunks;
  }

  // Once and early.
  JX_DEVICE void Open() {
    if constexpr (kCluster) {
      if (OwnsBarriers()) {
        for (uint64_t& barrier : shared_.barriers) ptx::MakeBarrierReleaseCluster(&barrier);
      }
      ptx::ArriveRelaxedCluster();
    }
  }

  // In a loop, keeps the compiler from holding every vector's addresses in registers throughout.
  JX_DEVICE void Forget() { first_chunk_ = ptx::Opaque(first_chunk_); }

  JX_DEVICE int index() const { return kCluster ? Block::Index() >> plan_.shift : Block::Index(); }
  JX_DEVICE int VectorAt(int k) const { return (first_chunk_ + k) * kLanes + Block::Lane(); }

  template <class Row>
  JX_DEVICE bool Holds(const Row& row, int k) const {
    return VectorAt(k) < row.vectors();
  }

  template <class Row, class Body>
  JX_DEVICE void ForEach(const Row& row, Body body) const {
    JX_UNROLL
    for (int k = 0; k < kVectors; k++) {
      if (Holds(row, k)) body(k, VectorAt(k));
    }
  }

  // Once, before the first offer. It waits until the other blocks are open.
  JX_DEVICE void Begin() {
    if constexpr (kCluster) ptx::WaitAcquireCluster();
    // Otherwise the compiler works it out again at each use, from registers that are slow to read.
    first_chunk_ = __shfl_sync(~0u, first_chunk_, 0);
  }

  // `term(k)` is run for all vectors, and counts for those that are held. That takes no branch.
  template <class Row, class Term>
  JX_DEVICE void Offer(const Row& row, Term term) {
    SumAndMax own[kVectors];
    JX_UNROLL
    for (int k = 0; k < kVectors; k++) {
      const SumAndMax value = term(k);
      own[k] = AcrossWarp({Holds(row, k) ? value.sum : 0, Holds(row, k) ? value.largest : 0});
    }
    JX_UNROLL
    for (int k = 0; k < kVectors; k++) {
      if (first_chunk_ + k >= plan_.chunks || Block::Lane() >= blocks()) continue;
      SumAndMax* to = &shared_.partials[turn_][first_chunk_ + k];
      if constexpr (kCluster) {
        ptx::SendCluster(Block::Lane(), to, BitCast<uint64_t>(own[k]), &shared_.barriers[turn_]);
      } else {
        *to = own[k];
      }
    }
    if (kCluster && OwnsBarriers())
      ptx::ExpectBytes(&shared_.barriers[turn_], sizeof(SumAndMax) * plan_.chunks);
  }

  // It waits for blocks whose own waits have deadlines.
  JX_DEVICE SumAndMax Result() {
    if constexpr (kCluster) {
      while (!ptx::HasOpenedAcquireCluster(&shared_.barriers[turn_])) continue;
    }
    auto at = [&](int chunk) {
      return chunk < plan_.chunks ? shared_.partials[turn_][chunk] : SumAndMax{};
    };
    const SumAndMax low = at(Block::Lane()), high = at(Block::Lane() + kLanes);
    turn_ = kCluster ? turn_ + 1 : turn_ ^ 1;
    return AcrossWarp({low.sum + high.sum, Max(low.largest, high.largest)});
  }

  template <class Row, class Term>
  JX_DEVICE SumAndMax Reduce(const Row& row, Term term) {
    Offer(row, term);
    Block::Sync();
    return Result();
  }

 private:
  static JX_DEVICE bool OwnsBarriers() { return Block::Thread() == Block::Threads() - kLanes; }
  JX_DEVICE int blocks() const { return kCluster ? 1 << plan_.shift : 1; }

  static JX_DEVICE SumAndMax AcrossWarp(const SumAndMax& own) {
    const uint32_t largest = kLargest ? __reduce_max_sync(~0u, own.largest) : 0;
    return {Block::WarpReduce(own.sum, [](float left, float right) { return left + right; }),
            largest};
  }

  Shared& shared_;
  const TeamPlan& plan_;
  int first_chunk_, turn_ = 0;
};

}  // namespace cuda
}  // namespace jx
