// Chooses a kernel and a grid for a product with its all-reduce.
#include "core/all_reduce/signature.h"
#include "cuda/all_reduce/launch.cuh"
#include "cuda/all_reduce/product.cuh"

namespace jx::all_reduce {
namespace {

// A cluster has at most two blocks. Larger ones cannot fill every SM, and all blocks
// that have tiles must be resident.
constexpr int kMostWarps = kProductThreads / kChunk;
static_assert(kMostProductColumns == 2 * kProductThreads * BFloat16::kPerVector);

template <class T, class Config>
void LaunchProduct(const cuda::Context& context, const Arguments& a) {
  const int most = context.sm_count(), wide = CeilDiv(a.hidden, kLine) > most;
  const int tiles = CeilDiv(a.hidden, kLine << wide), blocks = CeilDiv(tiles, CeilDiv(tiles, most));
  // Once the memory is busy, more loads in flight only hold up the small ones.
  const int stages = 4 * blocks > 3 * most ? Ring::kShallow : Ring::kDeep;
  const ProductPlan plan{wide, kProductWarps * kSlabRows >> wide, blocks * kLine << wide, stages};

  const int chunks = a.slot_map.row_slots / kChunk;
  const int shift = chunks > kMostWarps || (chunks > 4 && 2 * a.rows <= blocks);
  const TeamPlan team{shift, CeilDiv(chunks, 1 << shift), chunks};
  const int warps = Min(kMostWarps, Max(team.warps, kProductWarps) + 1);
  const cuda::Grid grid{unsigned(RoundUp(Max(blocks, a.rows << shift), 1 << shift)),
                        unsigned(warps * kChunk), Ring::Bytes(stages) + a.rows * sizeof(RowSums),
                        1u << shift};
  shift
      ? cuda::Launch<AllReduceProduct<T, Config, true>>(context, grid, plan, team, context.peers, a)
      : cuda::Launch<AllReduceProduct<T, Config, false>>(context, grid, plan, team, context.peers,
                                                         a);
}

template <class FloatFormat>
void LaunchAs(const cuda::Context& context, const Arguments& a) {
  auto launch = [&]<class Config>(Config) {
    LaunchProduct<cuda::Number<FloatFormat>, Config>(context, a);
  };
  if (a.extended()) {
    launch(ExtendedConfig{});
  } else if constexpr (std::is_same_v<FloatFormat, BFloat16>) {
    WithConfig(context.peers, a, launch);
  } else {
    launch(DynamicConfig<true>{});
  }
}

void Run(const Call& call, const cuda::Context& context) {
  if (context.device.capability() != 90 || !cuda::HasHopperFeatures(context)) {
    throw std::runtime_error("it needs a Hopper GPU, and jax_ext built with 90 in CUDAARCHS");
  }
  const auto launch =
      call[in::x].dtype == DType::kBFloat16 ? LaunchAs<BFloat16> : LaunchAs<Float16>;
  ForEachPiece(call, context.peers, [&](const Arguments& a) { launch(context, a); });
}

const Op<cuda::Context> registered[] = {{op::kProduct, Run}, {op::kProductNorm, Run}};

}  // namespace
}  // namespace jx::all_reduce
