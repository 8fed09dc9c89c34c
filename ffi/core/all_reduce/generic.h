// The all-reduce of rows of any length and alignment, which keeps a row in the `sum` output
// between its passes. It is the CPU's kernel, and the GPU's for rows that registers cannot hold.
#pragma once

#include <type_traits>

#include "core/all_reduce/quantise.h"
#include "core/all_reduce/row.h"
#include "core/all_reduce/shots.h"

namespace jx::all_reduce {

// What a rank sends: its partial sum of every row, or to each peer its partial sum of that peer's
// shard.
enum class Sends { kRows, kScatter };

// A back end whose one block takes all rows at once may have faster ways to `Sum` them, and to
// `Finish` one. Each says whether it did.
struct NoShortcut {
  static JX_DEVICE bool Finish(const Arguments&, int) { return false; }
};

template <NumberLike T, BlockLike Block, bool kExtended, Sends kSends = Sends::kRows,
          class Shortcut = NoShortcut>
class Generic {
 public:
  JX_DEVICE Generic(const Peers& peers, const Arguments& a) : a_(a), exchange_(peers) {}

  // A block exchanges `batch` rows at a time, so a thread alone waits once a batch.
  JX_DEVICE void Run(int batch, Shortcut shortcut = {}) {
    for (int first = Block::Index() * batch; first < a_.rows; first += Block::Count() * batch) {
      const int end = Min(first + batch, a_.rows);
      if constexpr (std::is_same_v<Shortcut, NoShortcut>) {
        Reduce(first, end);
      } else if (!shortcut.Sum(exchange_, a_)) {
        Reduce(first, end);
      }
      const bool ok = exchange_.AwaitHandshake();
      for (int i = first; i < end; i++) {
        const Row row(a_, i);
        if (!ok) ForEachVector(row, [&](int v) { row.Store(a_.sum, v, SentinelVector()); });
        if (a_.weight.data && !Shortcut::Finish(a_, i)) Finish(row);
      }
      if (kScatter && a_.normed) Gather(first, end);
    }
  }

 private:
  static constexpr bool kScatter = kSends == Sends::kScatter;
  using Row = all_reduce::Row<T, Block, DynamicConfig<false>>;
  using Shots = all_reduce::Shots<T, Block, DynamicConfig<false>>;
  static constexpr int N = T::kPerVector;

  template <class Body>
  static JX_DEVICE void ForEachVector(const Row& row, Body body) {
    for (int v = Block::Thread(); v < row.vectors(); v += Block::Threads()) body(v);
  }

  template <class Body>
  JX_DEVICE void Pass(int first, int end, Body body) const {
    for (int i = first; i < end; i++) {
      const Row row(a_, i);
      ForEachVector(row, [&](int v) { body(row, v); });
    }
  }

  JX_DEVICE void Reduce(int first, int end) {
    Shots shots{exchange_, a_.slot_map};
    auto pass = [&](auto body) {
      Pass(first, end, [&](const Row& row, int v) { body(row, v, shots.PlaceOf(row.index(), v)); });
    };
    pass([&](const Row& row, int v, const Place& place) {
      const Vector part = Sanitize(kScatter ? row.Load(a_.x, v) : row.Part(v));
      if constexpr (kScatter) {
        JX_NO_UNROLL
        for (int step = 1; step < shots.size(); step++) {
          const int peer = shots.After(step);
          shots.SendTo(peer, place, Sanitize(row.Load(a_.x + ShardOf(peer), v)));
        }
      } else {
        shots.Send(place, part);
      }
      if (shots.Adds(place)) row.Store(a_.sum, v, part);
    });
    if (!kScatter && shots.two_shot()) {
      pass([&](const Row& row, int v, const Place& place) {
        if (shots.Adds(place)) row.Store(a_.sum, v, shots.Add(place, row.Load(a_.sum, v)));
      });
    }
    pass([&](const Row& row, int v, const Place& place) {
      Vector sum[1] = {shots.Adds(place) ? row.Load(a_.sum, v) : Vector{}};
      shots.Complete(place, sum, [](int) { return true; });
      row.Store(a_.sum, v, sum[0]);
    });
  }

  JX_DEVICE int64_t ShardOf(int peer) const { return (peer - exchange_.rank()) * a_.shard_bytes; }

  // Gives every rank the rows that this one has normalised, and stores theirs.
  JX_DEVICE void Gather(int first, int end) {
    Shots shots{exchange_, a_.slot_map};
    auto place = [&](const Row& row, int v) { return shots.PlaceOf(a_.rows + row.index(), v); };
    Pass(first, end, [&](const Row& row, int v) {
      const Vector normed = Sanitize(row.Load(a_.normed, v));
      row.Store(a_.normed, v, normed);
      shots.Send(place(row, v), normed);
    });
    JX_NO_UNROLL
    for (int step = 1; step < shots.size(); step++) {
      const int peer = shots.After(step);
      Pass(first, end, [&](const Row& row, int v) {
        Vector normed[1];
        shots.ReceiveFrom(peer, place(row, v), normed, [](int) { return true; });
        row.Store(a_.normed + ShardOf(peer), v, normed[0]);
      });
    }
  }

  // On a GPU this runs with 32 warps, which makes it the same tree as `cuda::RowTeam`'s: across
  // each chunk, then every 32nd chunk in order, then across those 32.
  template <class Term>
  static JX_DEVICE float SumOver(const Row& row, Term term) {
    using Sum = std::conditional_t<Block::kLanes == 1, double, float>;
    auto plus = [](Sum left, Sum right) { return left + right; };
    const int lane = Block::Thread() % Block::kLanes;
    Sum total = 0;
    for (int v = Block::Thread(); v - lane < row.vectors(); v += Block::Threads()) {
      total += Block::WarpReduce(Sum(v < row.vectors() ? term(v) : 0), plus);
    }
    return Block::Reduce(lane == 0 ? total : 0, plus);
  }

  template <class H>
  JX_DEVICE Moments MomentsOf(const Row& row, H h) const {
    const float mean =
        a_.layer_norm ? row.Mean(SumOver(row, [&](int v) { return row.Total(h(v)); })) : 0;
    return {mean,
            row.InverseDeviation(SumOver(row, [&](int v) { return row.Squares(v, h(v), mean); }))};
  }

  JX_DEVICE void Finish(const Row& row) {
    auto sum = [&](int v) { return row.Load(a_.sum, v); };
    auto update = [&](auto value) {
      ForEachVector(row, [&](int v) { row.Store(a_.sum, v, value(v)); });
    };
    if constexpr (kExtended) {
      if (a_.bias.data) update([&](int v) { return row.Biased(v, sum(v)); });
      if (a_.post_weight.data) {
        const Moments moments = MomentsOf(row, sum);
        update([&](int v) { return row.PostNormalise(sum(v), row.PostWeight(v), moments); });
      }
      ForEachVector(row, [&](int v) { row.AddResidual(v, sum(v), row.OldResidual(v)); });
      // A warp quantises a group, whose vectors other threads stored. The reductions order that.
      Normalise(row, [&](int v) { return row.NewResidual(v); });
    } else {
      update([&](int v) { return row.Accumulate(v, sum(v), row.Residual(v)); });
      Normalise(row, sum);
    }
  }

  template <class H>
  JX_DEVICE void Normalise(const Row& row, H h) {
    const Moments moments = MomentsOf(row, h);
    auto normed = [&](int v) {
      const Floats<T> weighed = row.Weigh(h(v), moments.mean, row.NormWeight(row.Weight(v)));
      return row.Normalise(v, weighed, moments.inverse_deviation);
    };
    if (a_.normed) ForEachVector(row, [&](int v) { row.Store(a_.normed, v, normed(v)); });
    if (kSends == Sends::kRows && a_.quant.format != Format::kNone) Quantise(row, normed);
  }

  // The block takes a group that is the whole row, and a warp any other. Groups need not be whole
  // vectors.
  template <class Normed>
  JX_DEVICE void Quantise(const Row& row, Normed normed) {
    const int groups = a_.hidden / a_.quant.group,
              team = groups == 1 ? Block::Threads() : Block::kLanes;
    const int member = Block::Thread() % team, bits = a_.quant.value_bits();
    for (int g = Block::Thread() / team; g < groups; g += Block::Threads() / team) {
      const int begin = g * a_.quant.group, end = begin + a_.quant.group;
      auto inside = [&](int v, int i) { return v * N + i >= begin && v * N + i < end; };
      uint32_t largest = 0;
      for (int v = begin / N + member; v * N < end; v += team) {
        const Floats<T> values = Unpack<T>(normed(v));
        JX_UNROLL
        for (int i = 0; i < N; i++) {
          if (inside(v, i)) largest = Max(largest, MagnitudeBits(values[i]));
        }
      }
      auto larger = [](uint32_t left, uint32_t right) { return Max(left, right); };
      largest = groups == 1 ? Block::Reduce(largest, larger) : Block::WarpReduce(largest, larger);
      const Scale scale = ScaleOf<Block>(a_.quant, row.index(), BitCast<float>(largest));
      if (member == 0) StoreScale(a_.quant, row.index() * groups + g, scale);

      for (int v = begin / N + member; v * N < end; v += team) {
        const uint64_t quantised = Encode<Block>(a_.quant, Unpack<T>(normed(v)), scale);
        std::byte* to = a_.quant.values + size_t(row.index() * a_.hidden + v * N) * bits / 8;
        for (int byte = 0; byte < N * bits / 8; byte++) {
          if (inside(v, byte * 8 / bits)) to[byte] = std::byte(quantised >> 8 * byte);
        }
      }
    }
  }

  const Arguments& a_;
  Exchange<Block> exchange_;
};

}  // namespace jx::all_reduce
