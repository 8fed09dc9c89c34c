// Chooses a kernel and a grid for one piece. The choice changes no result.
#pragma once

#include <bit>

#include "core/all_reduce/generic.h"
#include "cuda/all_reduce/low_latency.cuh"
#include "cuda/all_reduce/pipelined.cuh"
#include "cuda/occupancy.h"

namespace jx::all_reduce {

template <class T, bool kExtended, Sends kSends>
__global__ void __launch_bounds__(1024, 1)
    AllReduceGeneric(const __grid_constant__ Peers peers, const __grid_constant__ Arguments a) {
  Generic<T, cuda::Block, kExtended, kSends>(peers, a).Run(1);
}

template <class T>
bool FitsRegisters(const Arguments& a) {
  const unsigned lanes = a.quant.group / T::kPerVector;
  const bool simple_groups =
      a.quant.group == a.hidden ||
      (a.quant.group % T::kPerVector == 0 && std::has_single_bit(lanes) && lanes <= kChunk);
  return a.aligned && a.vectors <= cuda::kMaxRowChunks * kChunk &&
         (a.quant.format == Format::kNone || simple_groups);
}

// How many times to halve a row among the blocks of a cluster, if the launch is small enough for
// the low-latency kernel.
inline std::optional<int> LowLatencyShift(const cuda::Context& context, int rows, int chunks) {
  for (int shift = cuda::HasHopperFeatures(context) ? 3 : 0; shift >= 0; shift--) {
    const int warps = CeilDiv(chunks, 1 << shift);
    if (warps >= kLowLatencyThreads / kChunk) break;
    if (shift && warps < 4) continue;  // An SM runs four warps as fast as one.
    if (rows << shift <= context.sm_count() * (warps <= 4 ? 2 : 1)) return shift;
  }
  return {};
}

// False, with nothing launched, if the blocks would not all be resident.
template <class T, class Config, QuantMode kQuantMode, bool kCluster>
bool LaunchLowLatency(const cuda::Context& context, const Arguments& a, int chunks, int shift) {
  constexpr auto kKernel = AllReduceLowLatency<T, Config, kQuantMode, kCluster>;
  const TeamPlan plan{shift, CeilDiv(chunks, 1 << shift), chunks};
  const cuda::Grid grid{unsigned(a.rows << shift), unsigned(plan.warps + 1) * kChunk, 0,
                        1u << shift};
  const int sharers = CeilDiv(int(grid.blocks), context.sm_count());
  if (cuda::BlocksThatFit<kKernel>(context, sharers, grid.threads) < sharers) return false;
  cuda::Launch<kKernel>(context, grid, plan, context.peers, a);
  return true;
}

// Teams wait for their like on other ranks, so all must be resident at once.
template <auto kKernel>
cuda::Grid PipelinedGrid(const cuda::Context& context, const TeamPlan& plan, int rows,
                         size_t bytes_per_thread) {
  const unsigned threads = plan.warps * kChunk;
  const size_t shared_bytes = threads * bytes_per_thread;
  const int wanted = Min<int>(kPipelinedThreads / threads, 8);
  const int most =
      context.sm_count() * cuda::BlocksThatFit<kKernel>(context, wanted, threads, shared_bytes);
  return {unsigned(CeilDiv(rows, CeilDiv(rows, most))), threads, shared_bytes};
}

template <class T, class Config, QuantMode kQuantMode>
void LaunchPipelined(const cuda::Context& context, const Arguments& a, int chunks) {
  constexpr auto kKernel = AllReducePipelined<T, Config, kQuantMode>;
  const TeamPlan plan{0, CeilDiv(chunks, kPipelinedVectors), chunks};
  const cuda::Grid grid =
      PipelinedGrid<kKernel>(context, plan, a.rows, SharedStash<T>::kVectors * sizeof(Vector));
  cuda::Launch<kKernel>(context, grid, plan, context.peers, a);
}

// False, with nothing launched, unless the low-latency kernel can take the launch.
template <class T, class Config, QuantMode kQuantMode>
bool LaunchIfSmall(const cuda::Context& context, const Arguments& a) {
  const int chunks = a.slot_map.row_slots / kChunk;
  const std::optional<int> shift = LowLatencyShift(context, a.rows, chunks);
  if (!shift) return false;
  return *shift ? LaunchLowLatency<T, Config, kQuantMode, true>(context, a, chunks, *shift)
                : LaunchLowLatency<T, Config, kQuantMode, false>(context, a, chunks, 0);
}

template <class T, class Config, QuantMode kQuantMode>
void LaunchResident(const cuda::Context& context, const Arguments& a) {
  if (LaunchIfSmall<T, Config, kQuantMode>(context, a)) return;
  const int chunks = a.slot_map.row_slots / kChunk;
  if constexpr (Config::kTwoShot || Config::kRanks == 2) {
    LaunchPipelined<T, Config, kQuantMode>(context, a, chunks);
  } else {
    // One-shot among more than two ranks is for small messages, which rarely come this far.
    LaunchPipelined<T, DynamicConfig<true>, AtRunTime(kQuantMode)>(context, a, chunks);
  }
}

// Calls `launch` with the first `Config` that describes the launch, and with `DynamicConfig` if
// there is none.
template <class... Config, class Launch>
void WithFirst(const Peers& peers, const Arguments& a, Launch launch) {
  if (!((Config::Describes(peers, a) && (launch(Config{}), true)) || ...))
    launch(DynamicConfig<true>{});
}

template <class Launch>
void WithConfig(const Peers& peers, const Arguments& a, Launch launch) {
  WithFirst<StaticConfig<2, false>, StaticConfig<4, false>, StaticConfig<4, true>,
            StaticConfig<8, false>, StaticConfig<8, true>>(peers, a, launch);
}

// Instances cost build time, so float16 has static configs only without quantised values, and
// float32 has none.
template <class T, QuantMode kQuantMode>
void LaunchWithQuantMode(const cuda::Context& context, const Arguments& a) {
  if constexpr (std::is_base_of_v<BFloat16, T> ||
                (std::is_base_of_v<Float16, T> && kQuantMode == QuantMode::kNone)) {
    WithConfig(context.peers, a, [&]<class Config>(Config) {
      LaunchResident<T, Config, Config::kStatic ? kQuantMode : AtRunTime(kQuantMode)>(context, a);
    });
  } else {
    LaunchResident<T, DynamicConfig<true>, AtRunTime(kQuantMode)>(context, a);
  }
}

template <class T, bool kExtended, Sends kSends = Sends::kRows>
void LaunchGeneric(const cuda::Context& context, const Arguments& a) {
  constexpr auto kKernel = AllReduceGeneric<T, kExtended, kSends>;
  const int most = context.sm_count() * cuda::BlocksThatFit<kKernel>(context, 1, 1024);
  const cuda::Grid grid{unsigned(Min(a.rows, most)), 1024};
  cuda::Launch<kKernel>(context, grid, context.peers, a);
}

// The pipelined kernel has no registers to spare for these launches.
template <class T>
void LaunchExtended(const cuda::Context& context, const Arguments& a) {
  const bool may_be_low_latency = FitsRegisters<T>(a) && a.quant.format == Format::kNone;
  if (may_be_low_latency && LaunchIfSmall<T, ExtendedConfig, QuantMode::kNone>(context, a)) return;
  LaunchGeneric<T, true>(context, a);
}

template <class FloatFormat>
void LaunchPiece(const cuda::Context& context, const Arguments& a) {
  using T = cuda::Number<FloatFormat>;
  if (a.extended()) return LaunchExtended<T>(context, a);
  if (!FitsRegisters<T>(a)) return LaunchGeneric<T, false>(context, a);
  const QuantParams& quant = a.quant;
  if (quant.format == Format::kNone) {
    LaunchWithQuantMode<T, QuantMode::kNone>(context, a);
  } else if (quant.format == Format::kFp8 && quant.group == a.hidden && !quant.scale.data &&
             !quant.power_of_two) {
    LaunchWithQuantMode<T, QuantMode::kRowFp8>(context, a);
  } else {
    LaunchWithQuantMode<T, QuantMode::kAny>(context, a);
  }
}

}  // namespace jx::all_reduce
