// The workers of core/logits/nucleus_pass.h. They keep the tile statistics of their part of a row
// in shared memory, and do one command at a time for the control warp.
#pragma once

#include "core/logits/distribution.h"
#include "core/logits/part_scan.h"

namespace jx::logits {

inline constexpr int kPartCandidates = 3;

// Far more than the share by which rounding can change a weight or a sum of weights.
inline constexpr float kMassMargin = 0x1p-10f;

struct Command {
  enum Kind { kScore, kWeigh, kDone } kind;
  float least;  // In powers of 2. A Gumbel-max round finds every token that scores this much,
  Thresholds thresholds;  // and is at or above the first of these.
};

// Of a warp's tiles or of a part. The masses are tempered, and count `top` as 1. That is NaN if a
// logit is.
struct PartSummary {
  float top;
  int top_id;
  float mass;
  float bar, light_mass;  // Tokens under `bar` have at least this much of the mass.

  JX_HOST_DEVICE Key key() const { return KeyOf(top, top_id); }
};

struct alignas(16) PartReport {
  PartSummary summary;
  Candidate candidates[kPartCandidates];
  uint32_t checksum, padding;
};

// For a part of at most `kTiles` tiles.
template <int kTiles>
struct PartMemory {
  ChunkMaxima maxima[kTiles * kStripsPerTile];
  uint32_t noise_bounds[kTiles * kStripsPerTile];
  uint16_t chunks[kTiles * kChunksPerTile];
  uint32_t count;
  // From the control warp.
  Command command;
  Distribution from;
  PartReport report;
  // From each warp.
  PartSummary summaries[kMostWorkers];
  Candidate candidates[kMostWorkers][kPartCandidates];
  Masses masses[kMostWorkers];
};

template <LogitsBlockLike Block, class Memory>
struct NucleusPart {
  Row row;
  int begin, end;  // Tiles.
  Memory& memory;

  JX_DEVICE int origin() const { return row.shard.origin + begin * kTile; }
  JX_DEVICE int strips() const { return (end - begin) * kStripsPerTile; }

  // A warp's bar is the logit of the mean weight in its first tile.
  JX_DEVICE void Summarise(float temperature) const {
    float shift = -kLargest, mass = 0, light_mass = 0, scale = 1, bar = -INFINITY;
    bool first = true;
    auto weigh = [&](const Tile<Block>& tile, float top) {
      // Tied to `top`, so that the logits are asked for before the temperature is awaited.
      scale = ExponentScale(top == top ? temperature : 1);
      float higher = Block::Larger(shift, ShiftFor(top));
      if (first) higher = FromOrdered(Block::WarpMax(Ordered(higher)));
      auto weight_of = [&](float logit) { return Block::Exp2((logit - higher) * scale); };
      float weights[tile.kSize];
      JX_UNROLL
      for (int i = 0; i < tile.kSize; i++) weights[i] = weight_of(fminf(tile.logits[i], kLargest));
      auto total = [&](float before, auto counts) {
        // A lone lane has a whole part's weights, and would lose small ones beside a long sum.
        constexpr bool kAddsLast = Block::kLanes == 1;
        float sums[4] = {kAddsLast ? 0 : before * weight_of(shift)};
        JX_UNROLL
        for (int i = 0; i < tile.kSize; i++) sums[i % 4] += counts(weights[i]) ? weights[i] : -0.0f;
        const float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        return kAddsLast ? sum + before * weight_of(shift) : sum;
      };
      mass = total(mass, [](float) { return true; });
      if (first) {
        const float mean = Block::WarpSum(mass) / kTile;
        bar = higher + Block::Log2(mean) * kLn2 * UsableTemperature(temperature);
      }
      const float light = weight_of(bar) * (1 - kMassMargin);
      light_mass = total(light_mass, [&](float weight) { return weight < light; });
      shift = higher, first = false;
    };
    Key best = BestOfTiles<Block>(row, begin, end, memory.maxima->of, weigh);
    best = Max(WarpBest<Block>(best), ThresholdAt(-INFINITY));
    const float share = Block::Exp2((shift - ShiftFor(ValueOf(best))) * scale);
    const PartSummary summary{ValueOf(best), IdOf(best), Block::WarpSum(mass * share), bar,
                              Block::WarpSum(light_mass * share)};
    if (Block::Lane() == 0) memory.summaries[WarpIndex<Block>()] = summary;
  }

  // The workers make a short part's while the control warp adds up their summaries. The control
  // warp makes a long part's while they read it.
  JX_DEVICE bool is_short() const { return strips() <= Block::Threads(); }

  template <LogitsBlockLike Maker>
  JX_DEVICE void MakeNoiseBounds(const Noise& noise) const {
    JX_NO_UNROLL
    for (int s = Maker::Thread(); s < strips(); s += Maker::Threads()) {
      memory.noise_bounds[s] = noise.NoiseBounds(origin() + s * kStrip);
    }
  }

  JX_DEVICE void Do(const Command& command) const {
    command.kind == Command::kScore ? Score(command.thresholds.of[0], command.least)
                                    : Weigh(command.thresholds);
  }

 private:
  JX_DEVICE void Score(Key threshold, float least) const {
    const Distribution& from = memory.from;
    const int chunks = Append<Block>(memory, 0, [&](auto next) {
      const float shift = from.whole.shift(), scale = from.exponent_scale;
      JX_NO_UNROLL
      for (int s = Block::Thread(); s < strips(); s += Block::Threads()) {
        const ChunkMaxima tops = memory.maxima[s];
        const uint32_t noise_bounds = memory.noise_bounds[s];
        uint32_t chosen = 0;
        JX_UNROLL
        for (int c = 0; c < 4; c++) {
          const bool reaches = Noise::MayReach(noise_bounds, c, tops.of[c] - shift, scale, least);
          chosen |= (reaches & (tops.of[c] >= ValueOf(threshold))) << c;
        }
        JX_NO_UNROLL
        while (chosen) {
          const int c = Block::BitWidth(chosen) - 1;
          memory.chunks[next()] = 4 * s + c;
          chosen ^= 1 << c;
        }
      }
    });
    TopCandidates candidates;
    JX_NO_UNROLL
    for (int quad = Block::Thread(); quad < 4 * chunks; quad += Block::Threads()) {
      const int id = IdOfQuad(origin(), memory.chunks, quad);
      float logits[4], noises[4];
      row.Load<Block>(id, 0, logits);
      from.noise.OfQuad<Block>(id, noises);
      candidates.Offer(id, logits, noises, from.whole.top, from.inverse_temperature, threshold);
    }
    candidates.ForBest<Block, kPartCandidates>([&](int place, const Candidate& candidate) {
      memory.candidates[WarpIndex<Block>()][place] = candidate;
    });
  }

  // A thread reads those of its own chunks that reach the lowest threshold, so the order of the
  // sums is fixed. It goes backwards, since what was read last is the likeliest to be in the cache.
  JX_DEVICE void Weigh(const Thresholds& thresholds) const {
    constexpr int kMostCached = 64;  // Tiles. A longer part is one of a large batch.
    constexpr int kAhead = 4;
    MassSums sums(thresholds, memory.from.whole.shift(), memory.from.exponent_scale);
    const float* maxima = memory.maxima->of;
    const int chunks = 4 * strips(), threads = Block::Threads();
    JX_NO_UNROLL
    for (int first = Block::Thread(); first < chunks; first += 32 * threads) {
      uint32_t wanted = 0;
      JX_NO_UNROLL
      for (int at = first, bit = 0; at < chunks && bit < 32; at += threads, bit++) {
        wanted |= uint32_t(maxima[at] >= ValueOf(thresholds.of[0])) << bit;
      }
      auto take_last = [&](uint32_t& bits) {
        const int bit = Block::BitWidth(bits) - 1;
        bits ^= 1u << bit;
        return origin() + (first + bit * threads) * kChunk;
      };
      uint32_t far = end - begin > kMostCached ? wanted : 0;
      JX_NO_UNROLL
      for (int i = 0; i < kAhead && far; i++) row.PrefetchChunk<Block>(take_last(far));
      JX_NO_UNROLL
      while (wanted) {
        if (far) row.PrefetchChunk<Block>(take_last(far));
        sums.Add<Block>(Chunk<Block>(row, take_last(wanted)));
      }
    }
    const Masses total = Block::WarpReduce(sums.own(), AddMasses{});
    if (Block::Lane() == 0) memory.masses[WarpIndex<Block>()] = total;
  }
};

}  // namespace jx::logits
