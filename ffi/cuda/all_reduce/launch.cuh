// Chooses a kernel and a grid for one piece. The choice changes no result.
#pragma once

#include <bit>

#include "core/all_reduce/streamed.h"
#include "cuda/all_reduce/quick.cuh"
#include "cuda/all_reduce/striding.cuh"
#include "cuda/occupancy.h"

namespace jx::all_reduce {

template <class T, bool kExtended, Sends kSends>
__global__ void __launch_bounds__(1024, 1)
    AllReduceStreamed(const __grid_constant__ Peers peers, const __grid_constant__ Arguments a) {
  Streamed<T, cuda::Block, kExtended, kSends>(peers, a).Run(1);
}

template <class T>
bool FitsRegisters(const Arguments& a) {
  const unsigned lanes = a.coding.group / T::kPerVector;
  const bool simple_groups =
      a.coding.group == a.hidden ||
      (a.coding.group % T::kPerVector == 0 && std::has_single_bit(lanes) && lanes <= kChunk);
  return a.aligned && a.vectors <= cuda::kMaxRowChunks * kChunk &&
         (a.coding.format == Format::kNone || simple_groups);
}

// How many times to halve a row among the blocks of a cluster, if the launch is small enough for
// the latency kernel.
inline std::optional<int> QuickShift(const cuda::Context& context, int rows, int chunks) {
  for (int shift = cuda::HasHopperFeatures(context) ? 3 : 0; shift >= 0; shift--) {
    const int warps = CeilDiv(chunks, 1 << shift);
    if (warps >= kQuickThreads / kChunk) break;
    if (shift && warps < 4) continue;  // An SM runs four warps as fast as one.
    if (rows << shift <= context.sm_count() * (warps <= 4 ? 2 : 1)) return shift;
  }
  return {};
}

// False, with nothing launched, if the blocks would not all be resident.
template <class T, class Known, Codes kCodes, bool kCluster>
bool LaunchQuick(const cuda::Context& context, const Arguments& a, int chunks, int shift) {
  constexpr auto kKernel = AllReduceQuick<T, Known, kCodes, kCluster>;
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
cuda::Grid StridingGrid(const cuda::Context& context, const TeamPlan& plan, int rows,
                        size_t bytes_per_thread) {
  const unsigned threads = plan.warps * kChunk;
  const size_t shared_bytes = threads * bytes_per_thread;
  const int wanted = Min<int>(kStridingThreads / threads, 8);
  const int most =
      context.sm_count() * cuda::BlocksThatFit<kKernel>(context, wanted, threads, shared_bytes);
  return {unsigned(CeilDiv(rows, CeilDiv(rows, most))), threads, shared_bytes};
}

template <class T, class Known, Codes kCodes>
void LaunchStriding(const cuda::Context& context, const Arguments& a, int chunks) {
  constexpr auto kKernel = AllReduceStriding<T, Known, kCodes>;
  const TeamPlan plan{0, CeilDiv(chunks, kStridingVectors), chunks};
  const cuda::Grid grid =
      StridingGrid<kKernel>(context, plan, a.rows, SharedStash<T>::kVectors * sizeof(Vector));
  cuda::Launch<kKernel>(context, grid, plan, context.peers, a);
}

// False, with nothing launched, unless the latency kernel can take the launch.
template <class T, class Known, Codes kCodes>
bool LaunchIfSmall(const cuda::Context& context, const Arguments& a) {
  const int chunks = a.slot_map.row_slots / kChunk;
  const std::optional<int> shift = QuickShift(context, a.rows, chunks);
  if (!shift) return false;
  return *shift ? LaunchQuick<T, Known, kCodes, true>(context, a, chunks, *shift)
                : LaunchQuick<T, Known, kCodes, false>(context, a, chunks, 0);
}

template <class T, class Known, Codes kCodes>
void LaunchResident(const cuda::Context& context, const Arguments& a) {
  if (LaunchIfSmall<T, Known, kCodes>(context, a)) return;
  const int chunks = a.slot_map.row_slots / kChunk;
  if constexpr (Known::kTwoShot || Known::kRanks == 2) {
    LaunchStriding<T, Known, kCodes>(context, a, chunks);
  } else {
    // One-shot among more than two ranks is for small messages, which rarely come this far.
    LaunchStriding<T, Any<true>, AtRunTime(kCodes)>(context, a, chunks);
  }
}

// Calls `launch` with the first `Known` that describes the launch, and with `Any` if there is none.
template <class... Known, class Launch>
void WithFirst(const Peers& peers, const Arguments& a, Launch launch) {
  if (!((Known::Describes(peers, a) && (launch(Known{}), true)) || ...)) launch(Any<true>{});
}

template <class Launch>
void WithKnown(const Peers& peers, const Arguments& a, Launch launch) {
  WithFirst<Usual<2, false>, Usual<4, false>, Usual<4, true>, Usual<8, false>, Usual<8, true>>(
      peers, a, launch);
}

// Instances cost build time, so float16 has usual ones only without codes, and float32 has none.
template <class T, Codes kCodes>
void LaunchCodes(const cuda::Context& context, const Arguments& a) {
  if constexpr (std::is_base_of_v<BFloat16, T> ||
                (std::is_base_of_v<Float16, T> && kCodes == Codes::kNone)) {
    WithKnown(context.peers, a, [&]<class Known>(Known) {
      LaunchResident<T, Known, Known::kUsual ? kCodes : AtRunTime(kCodes)>(context, a);
    });
  } else {
    LaunchResident<T, Any<true>, AtRunTime(kCodes)>(context, a);
  }
}

template <class T, bool kExtended, Sends kSends = Sends::kRows>
void LaunchStreamed(const cuda::Context& context, const Arguments& a) {
  constexpr auto kKernel = AllReduceStreamed<T, kExtended, kSends>;
  const int most = context.sm_count() * cuda::BlocksThatFit<kKernel>(context, 1, 1024);
  const cuda::Grid grid{unsigned(Min(a.rows, most)), 1024};
  cuda::Launch<kKernel>(context, grid, context.peers, a);
}

// The striding kernel has no registers to spare for these launches.
template <class T>
void LaunchExtended(const cuda::Context& context, const Arguments& a) {
  const bool may_be_quick = FitsRegisters<T>(a) && a.coding.format == Format::kNone;
  if (may_be_quick && LaunchIfSmall<T, Extended, Codes::kNone>(context, a)) return;
  LaunchStreamed<T, true>(context, a);
}

template <class FloatFormat>
void LaunchPiece(const cuda::Context& context, const Arguments& a) {
  using T = cuda::Number<FloatFormat>;
  if (a.extended()) return LaunchExtended<T>(context, a);
  if (!FitsRegisters<T>(a)) return LaunchStreamed<T, false>(context, a);
  const Coding& coding = a.coding;
  if (coding.format == Format::kNone) {
    LaunchCodes<T, Codes::kNone>(context, a);
  } else if (coding.format == Format::kFp8 && coding.group == a.hidden && !coding.scale.data &&
             !coding.power_of_two) {
    LaunchCodes<T, Codes::kRowFp8>(context, a);
  } else {
    LaunchCodes<T, Codes::kAny>(context, a);
  }
}

}  // namespace jx::all_reduce
