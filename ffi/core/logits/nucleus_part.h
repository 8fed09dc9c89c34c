// The workers of core/logits/nucleus_pass.h. They keep the digest of their part of a row in shared
// memory, and do one errand at a time for the clerk.
#pragma once

#include "core/logits/distribution.h"
#include "core/logits/part_scan.h"

namespace jx::logits {

inline constexpr int kPartRunners = 3;

struct Errand {
  enum Kind { kRace, kWeigh, kDone } kind;
  float least;    // In powers of 2. A race finds every token that scores this much,
  Floors floors;  // and is at or above the first of these.
};

// For a part of at most `kTiles` tiles.
template <int kTiles>
struct PartMemory {
  ChunkMaxima maxima[kTiles * kStripsPerTile];
  uint32_t ceilings[kTiles * kStripsPerTile];
  uint16_t chunks[kTiles * kChunksPerTile];
  uint32_t count;
  // From the clerk.
  Errand errand;
  Distribution from;
  Entry best[kPartRunners];
  // From each warp. A summary has only the tempered mass, and its top is NaN if a logit is.
  LogitsSummary summaries[kMostWorkers];
  Entry runners[kMostWorkers][2];
  Masses masses[kMostWorkers];
};

template <LogitsBlockLike Block, class Memory>
struct NucleusPart {
  Row row;
  int begin, end;  // Tiles.
  Memory& memory;

  JX_DEVICE int origin() const { return row.shard.origin + begin * kTile; }
  JX_DEVICE int strips() const { return (end - begin) * kStripsPerTile; }

  JX_DEVICE void Summarise(float temperature) const {
    float shift = -kLargest, mass = 0, scale = 1;
    auto weigh = [&](const Tile<Block>& tile, float top) {
      // Tied to `top`, so that the logits are asked for before the temperature is awaited.
      scale = ExponentScale(top == top ? temperature : 1);
      const float higher = Block::Larger(shift, ShiftFor(top));
      float sums[4] = {mass * Block::Exp2((shift - higher) * scale)};
      JX_UNROLL
      for (int i = 0; i < tile.kSize; i++) {
        sums[i % 4] += Block::Exp2((fminf(tile.logits[i], kLargest) - higher) * scale);
      }
      shift = higher, mass = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    };
    Key best = BestOfTiles<Block>(row, begin, end, memory.maxima->of, weigh);
    best = Max(WarpBest<Block>(best), FloorAt(-INFINITY));
    mass = Block::WarpSum(mass * Block::Exp2((shift - ShiftFor(ValueOf(best))) * scale));
    if (Block::Lane() == 0) {
      memory.summaries[WarpIndex<Block>()] = {ValueOf(best), IdOf(best), 0, mass};
    }
  }

  // The workers make a short part's while the clerk adds up their summaries. The clerk makes a long
  // part's while they read it.
  JX_DEVICE bool is_short() const { return strips() <= Block::Threads(); }

  template <LogitsBlockLike Maker>
  JX_DEVICE void MakeCeilings(const Noise& noise) const {
    JX_NO_UNROLL
    for (int s = Maker::Thread(); s < strips(); s += Maker::Threads()) {
      memory.ceilings[s] = noise.Ceilings(origin() + s * kStrip);
    }
  }

  JX_DEVICE void Do(const Errand& errand) const {
    errand.kind == Errand::kRace ? Race(errand.floors.of[0], errand.least) : Weigh(errand.floors);
  }

 private:
  JX_DEVICE void Race(Key floor, float least) const {
    const Distribution& from = memory.from;
    const int chunks = Append<Block>(memory, 0, [&](auto next) {
      const float shift = from.whole.shift(), scale = from.exponent_scale;
      JX_NO_UNROLL
      for (int at = Block::Thread(); at < 4 * strips(); at += Block::Threads()) {
        const float top = memory.maxima[at / 4].of[at % 4];
        const uint32_t ceilings = memory.ceilings[at / 4];
        if (Noise::MayReach(ceilings, at % 4, top - shift, scale, least) &
            (top >= ValueOf(floor))) {
          memory.chunks[next()] = at;
        }
      }
    });
    Podium podium;
    JX_NO_UNROLL
    for (int quad = Block::Thread(); quad < 4 * chunks; quad += Block::Threads()) {
      const int id = IdOfQuad(origin(), memory.chunks, quad);
      float logits[4], noises[4];
      row.Load<Block>(id, 0, logits);
      from.noise.OfQuad<Block>(id, noises);
      podium.Offer(id, logits, noises, from.whole.top, from.inverse_temperature, floor);
    }
    podium.ForBest<Block>([&](int place, const Entrant& entrant) {
      memory.runners[WarpIndex<Block>()][place] = {entrant};
    });
  }

  // Backwards, since the tiles that were read last are the likeliest to be in the cache.
  JX_DEVICE void Weigh(const Floors& floors) const {
    constexpr int kMostCached = 64;  // A longer part is one of a large batch.
    MassSums sums(floors, memory.from.whole.shift(), memory.from.exponent_scale);
    auto reaches = [&](int tile) {
      const float* maxima = memory.maxima->of + (tile - begin) * kChunksPerTile;
      bool any = false;
      for (int c = Block::Lane(); c < kChunksPerTile; c += Block::kLanes) {
        any |= maxima[c] >= ValueOf(floors.of[0]);
      }
      return Block::Ballot(any) != 0;
    };
    const int warps = WarpCount<Block>(), first = begin + WarpIndex<Block>();
    int tile = first < end ? end - 1 - (end - 1 - first) % warps : -1;
    bool wanted = tile >= begin && reaches(tile);
    JX_NO_UNROLL
    for (; tile >= begin; tile -= warps) {
      const bool next = tile - warps >= begin && reaches(tile - warps);
      if (next && end - begin > kMostCached) row.PrefetchTile<Block>(tile - warps);
      if (wanted) sums.Add(Tile<Block>(row, tile));
      wanted = next;
    }
    const Masses total = Block::WarpReduce(sums.own(), AddMasses{});
    if (Block::Lane() == 0) memory.masses[WarpIndex<Block>()] = total;
  }
};

}  // namespace jx::logits
