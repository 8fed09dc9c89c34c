// The statistics pass, which is the first launch of a logits op. It reads each logit once, waits
// for nobody, and leaves a summary of each tile, and for each chunk its maximum and a bound on its
// noise. The second launch works from those.
#pragma once

#include "core/logits/filters.h"
#include "core/logits/shard.h"

namespace jx::logits {

struct TileStats {
  Shard shard;
  PerRow<float> temperature;  // Absent unless sampling.
  RowKeys keys;               // Likewise.
  bool lists;                 // Whether the op lists the best tokens of every row.
  bool tempered_only;         // Whether a row's tempered mass will do for both.
  // If present, a row whose top-k is from 1 to `longest_k` needs neither its mass nor noise bounds.
  PerRow<int> top_k;
  int longest_k;

  JX_HOST_DEVICE bool KeepsMaxima(float temperature) const { return lists || temperature > 0; }
};

template <LogitsBlockLike Block, bool kOnce>
JX_DEVICE float TileMass(const Tile<Block, kOnce>& tile, float shift, float scale) {
  float weights[tile.kSize];
  JX_UNROLL
  for (int i = 0; i < tile.kSize; i++) weights[i] = Block::Exp2((tile.logits[i] - shift) * scale);
  float sums[4] = {weights[0], weights[1], weights[2], weights[3]};
  JX_UNROLL
  for (int i = 4; i < tile.kSize; i += 4) {
    JX_UNROLL
    for (int j = 0; j < 4; j++) sums[j] += weights[i + j];
  }
  return Block::WarpSum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Run by one warp. `kOnce` is for logits that would push the statistics out of the cache.
// The row has the temperature of `request`.
template <LogitsBlockLike Block, bool kOnce = false>
JX_DEVICE void ComputeTileStats(const TileStats& stats, int row_index, int tile_index,
                                int request) {
  const Row row{stats.shard, row_index};
  const float temperature = stats.temperature.values ? stats.temperature[request] : 0;
  const bool weighed =
      !stats.top_k.values || uint32_t(stats.top_k[request]) - 1 >= uint32_t(stats.longest_k);
  // A lane makes the noise bounds of one strip, so one warp in a few makes them for its neighbours.
  constexpr uint32_t kSpan = Max(1, Block::kLanes / kStripsPerTile);
  const uint32_t span = tile_index / kSpan;
  const bool noisy =
      stats.keys.length && tile_index == Min<int>(span * kSpan + span % kSpan, row.shard.tiles - 1);
  const Noise noise = noisy ? stats.keys[row_index] : Noise{};
  Tile<Block, kOnce> tile(row, tile_index);
  if (noisy && weighed && temperature > 0) {
    JX_UNROLL
    for (int i = 0; i < int(kSpan) * kStripsPerTile; i += Block::kLanes) {
      const int strip = span * kSpan * kStripsPerTile + i + Block::Lane();
      const uint32_t noise_bounds = noise.NoiseBounds(row.shard.origin + strip * kStrip);
      if (strip < row.strips()) row.noise_bounds()[strip] = noise_bounds;
    }
  }

  float quads[tile.kSize / 4], top = -INFINITY;
  JX_UNROLL
  for (int q = 0; q < tile.kSize / 4; q++) {
    const float* four = tile.logits + 4 * q;
    quads[q] = Block::Larger(Block::Larger(four[0], four[1]), Block::Larger(four[2], four[3]));
    top = Block::Larger(top, quads[q]);
  }
  if (stats.KeepsMaxima(temperature)) {
    Block::StoreChunkMaxima(quads, row.maxima() + tile_index * kChunksPerTile);
  }
  top = FromOrdered(Block::WarpMax(Ordered(top)));
  const int top_id = ~Block::WarpMax(~uint32_t(tile.IdWith(top)));

  if (!weighed || (stats.tempered_only && temperature == 0)) {
    float any = tile.logits[0];
    if constexpr (Block::kLanes == 1) {
      any = TopOfWholeTile<Block>(tile.logits);
    } else {
      JX_UNROLL
      for (float logit : tile.logits) any = Block::LargerOrNaN(any, logit);
    }
    const float mass = Block::Ballot(any != any) ? NaN() : top > -INFINITY;
    if (Block::Lane() == 0) row.summaries()[tile_index] = {top, top_id, mass, mass};
    return;
  }
  if (top == INFINITY) {
    JX_UNROLL
    for (float& logit : tile.logits) logit = Finite(logit);
  }
  const bool tempered = temperature > 0 && temperature != 1;
  const float shift = ShiftFor(top);
  const float tempered_mass = TileMass(tile, shift, tempered ? ExponentScale(temperature) : kLog2E);
  const float mass =
      tempered && !stats.tempered_only ? TileMass(tile, shift, kLog2E) : tempered_mass;
  if (Block::Lane() == 0) row.summaries()[tile_index] = {top, top_id, mass, tempered_mass};
}

}  // namespace jx::logits
