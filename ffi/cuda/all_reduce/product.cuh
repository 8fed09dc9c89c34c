// A few rows' product with weights that are read once, posted tile by tile, and its all-reduce.
//
// A tile is all the rows of some columns, and a block takes one tile after another. In each step,
// each of the block's first eight warps multiplies a slab of `w`, which comes through a ring in
// shared memory. At a tile's end the warps add up their sums in a fixed order and post them, while
// the ring fills for the next tile. After its last tile a block goes on as in
// `AllReduceLowLatency`.
#pragma once

#include "cuda/all_reduce/low_latency.cuh"
#include "cuda/all_reduce/ring.cuh"

namespace jx::all_reduce {

inline constexpr int kProductThreads = 512;

// One row's sums from each warp. The padding spreads rows over the banks.
struct alignas(16) RowSums {
  float of[kProductWarps][kLine];
  float padding[8];
};

template <class T>
class Product {
 public:
  // It starts the first loads.
  JX_DEVICE Product(const ProductPlan& plan, const Arguments& a, std::byte* shared)
      : plan_(plan),
        a_(a),
        ring_(plan, a, shared),
        sums_(reinterpret_cast<RowSums*>(shared + Ring::Bytes(plan.stages))) {}

  template <class Shots>
  JX_DEVICE void Run(Shots& shots) {
    if (Block::Thread() >= kMultipliers) return PrefetchSlots(shots);
    JX_NO_UNROLL
    for (int column = plan_.FirstColumn(a_); column < a_.hidden; column += plan_.stride) {
      Sums sums = {};
      JX_NO_UNROLL
      for (int k = 0; k < a_.depth; k += plan_.step) AddSlab(sums, ring_.Next());
      Share(sums);
      cuda::ptx::SyncFirst<kMultipliers>();
      Post(shots, column);
      if (column + plan_.stride < a_.hidden) cuda::ptx::SyncFirst<kMultipliers>();
    }
  }

 private:
  using Block = cuda::Block;
  using Sums = float[kLine / 8][4];

  // Run by the other warps. Weights have pushed the slots out of the cache since their last use.
  template <class Shots>
  JX_DEVICE void PrefetchSlots(const Shots& shots) const {
    constexpr int kPerSector = 32 / sizeof(Vector);
    const int message = a_.rows * a_.slot_map.row_slots, threads = Block::Threads() - kMultipliers;
    const int slots = shots.two_shot() ? a_.slot_map.sums + message : shots.size() * message;
    if (!shots.exchange.ok()) return;
    JX_NO_UNROLL
    for (int slot = kPerSector * (Block::Index() * threads + Block::Thread() - kMultipliers);
         slot < slots; slot += kPerSector * Block::Count() * threads) {
      cuda::ptx::PrefetchToL2(shots.exchange.AddressOf(slot));
    }
  }

  // The rows past those of `x` hold anything, which reaches only sums that are dropped.
  static JX_DEVICE void AddSlab(Sums& sums, uint32_t stage) {
    constexpr bool kBFloat16 = std::is_base_of_v<BFloat16, T>;
    const uint32_t row = Block::Lane() % 16, half = Block::Lane() / 16;
    const Vector x = cuda::ptx::LoadMatrices(stage + Ring::Input(row, half));
    JX_UNROLL
    for (int v = 0; v < kLine / 8; v += 2) {
      const Vector w = cuda::ptx::LoadMatricesTransposed(stage + Ring::Weight(row, v + half));
      cuda::ptx::MultiplyMatrices<kBFloat16>(sums[v], x, w.words);
      cuda::ptx::MultiplyMatrices<kBFloat16>(sums[v + 1], x, w.words + 2);
    }
  }

  JX_DEVICE void Share(const Sums& sums) const {
    JX_UNROLL
    for (int half = 0; half < 2; half++) {
      const int row = 8 * half + Block::Lane() / 4;
      if (row >= a_.rows) break;
      JX_UNROLL
      for (int v = 0; v < kLine / 8; v++) {
        const float* pair = sums[v] + 2 * half;
        reinterpret_cast<float2*>(sums_[row].of[Block::Warp()])[4 * v + Block::Lane() % 4] = {
            pair[0], pair[1]};
      }
    }
  }

  template <class Shots>
  JX_DEVICE void Post(Shots& shots, int column) const {
    constexpr uint32_t kPerLine = kLine / T::kPerVector;
    struct alignas(16) Aligned {
      Floats<T> floats;
    };
    const uint32_t own = Block::Thread() & ((kPerLine << plan_.shift) - 1);
    const int v = column / T::kPerVector + own, row = Block::Thread() / kPerLine >> plan_.shift;
    if (v >= a_.vectors || row >= a_.rows) return;
    auto slice = [&](int i) {
      const float* line = sums_[row].of[own / kPerLine * (kProductWarps / 2) + i];
      return Aligned(reinterpret_cast<const Aligned*>(line)[own % kPerLine]).floats;
    };
    auto four = [&](int i) { return slice(i) + slice(i + 1) + slice(i + 2) + slice(i + 3); };
    Floats<T> total = four(0);
    if (!plan_.shift) total = total + four(4);
    shots.Send(shots.PlaceOf(row, v), Sanitize(Pack(total)));
  }

  const ProductPlan& plan_;
  const Arguments& a_;
  Ring ring_;
  RowSums* sums_;
};

// It has been tuned only for Hopper, and is compiled for nothing else.
template <class T, class Config, bool kCluster>
__global__ void __launch_bounds__(kProductThreads, 1)
    AllReduceProduct(const __grid_constant__ ProductPlan plan,
                     const __grid_constant__ TeamPlan team, const __grid_constant__ Peers peers,
                     const __grid_constant__ Arguments a) {
#if __CUDA_ARCH__ == 900
  extern __shared__ __align__(kLineBytes) std::byte ring_and_sums[];
  Product<T> product(plan, a, ring_and_sums);
  LowLatencyRow<T, SentAhead<Config>, QuantMode::kNone, kCluster>(team, peers, a, [&](auto& shots) {
    product.Run(shots);
    // A warp that is idle reads the handshakes meanwhile, and polls for no part until now.
    shots.exchange.AwaitHandshake();
  });
#else
  __trap();
#endif
}

}  // namespace jx::all_reduce
