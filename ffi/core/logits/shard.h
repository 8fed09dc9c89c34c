// A rank's shard of the logits, addressed by global id, and the tile statistics that the first
// launch makes.
//
// Ids fall into chunks of 16, strips of 64 and tiles of 512, counted from `origin`. Strips start at
// multiples of 64 in the whole vocabulary, because the noise does. Ids outside the shard read as
// -inf.
#pragma once

#include "core/call.h"
#include "core/layout.h"
#include "core/logits/noise.h"
#include "core/logits/signature.h"

namespace jx::logits {

inline constexpr int kTile = 512;
inline constexpr int kChunksPerTile = kTile / kChunk, kStripsPerTile = kTile / kStrip;

// Of a tile, a rank's shard or a whole row. The masses are sums of exp(logit - ShiftFor(top)), at
// temperature 1 and at the row's own. A NaN among the logits makes `mass` NaN.
struct alignas(16) LogitsSummary {
  float top;
  int top_id;
  float mass;
  float tempered_mass;

  JX_HOST_DEVICE Key key() const { return KeyOf(top, top_id); }
  JX_HOST_DEVICE float shift() const { return ShiftFor(top); }
  JX_HOST_DEVICE bool has_nan() const { return mass != mass; }
  JX_HOST_DEVICE float LogProbability(float logit) const {
    return Finite(logit) - shift() - logf(mass);
  }
};

// The 32-bit words that the tile statistics need for one row.
struct StatsShape {
  static constexpr int kSummaryWords = sizeof(LogitsSummary) / sizeof(uint32_t);
  int tiles;

  // It suits every rank, whose `origin` may lie before its first id.
  static StatsShape Of(int width) {
    return {CeilDiv(width + (width % kStrip ? kStrip - 1 : 0), kTile)};
  }
  int maxima() const { return tiles * kChunksPerTile; }
  int noise_bounds() const { return tiles * kStripsPerTile; }
};

struct Shard {
  const std::byte* logits;   // [rows, width]
  LogitsSummary* summaries;  // [rows, tiles]
  float* maxima;             // [rows, tiles * kChunksPerTile]
  uint32_t* noise_bounds;    // [rows, tiles * kStripsPerTile], of the noise
  DType dtype;
  int rows, width, tiles;
  int origin, first, end;  // The ids that count are first to end - 1.
  bool aligned;            // Whether each four ids from a multiple of 4 are one aligned access.
  float softcap, inverse_softcap;  // 0 for none.

  static Shard Of(const Call& call, const Peers& peers) {
    return Of(call, peers, call[in::logits], call.Find(out::summaries), call.Find(out::maxima),
              call.Find(out::noise_bounds));
  }

  static Shard Of(const Call& call, const Peers& peers, const Buffer& logits,
                  const Buffer& summaries, const Buffer& maxima, const Buffer& noise_bounds) {
    const int width = logits.dims.back(), first = peers.rank * width;
    const float softcap = call.Has(setting::softcap) ? call[setting::softcap] : 0;
    return {logits.data,
            summaries.as<LogitsSummary>(),
            maxima.as<float>(),
            noise_bounds.as<uint32_t>(),
            logits.dtype,
            int(logits.count() / width),
            width,
            StatsShape::Of(width).tiles,
            first / kStrip * kStrip,
            first,
            Max(first, Min<int>(first + width, call[setting::vocab])),
            width % 4 == 0 && IsAligned(logits.data),
            softcap,
            softcap ? float(1 / call[setting::softcap]) : 0};
  }
};

struct Row {
  const Shard& shard;
  int index;

  JX_HOST_DEVICE LogitsSummary* summaries() const {
    return shard.summaries + size_t(index) * shard.tiles;
  }
  JX_HOST_DEVICE float* maxima() const {
    return shard.maxima + size_t(index) * shard.tiles * kChunksPerTile;
  }
  JX_HOST_DEVICE int strips() const { return shard.tiles * kStripsPerTile; }
  JX_HOST_DEVICE uint32_t* noise_bounds() const {
    return shard.noise_bounds + size_t(index) * strips();
  }
  JX_HOST_DEVICE bool Holds(int id) const { return id >= shard.first && id < shard.end; }

  // Quad q of `logits` gets the four ids from `id + q * stride`, after softcap. Both are multiples
  // of 4. All the loads are in flight at once. `kOnce` spares the cache.
  template <LogitsBlockLike Block, bool kOnce = false, int N>
  JX_DEVICE void Load(int id, int stride, float (&logits)[N]) const {
    if (shard.dtype == DType::kFloat32) {
      LoadAs<Block, kOnce, Float32>(id, stride, logits);
    } else if (shard.dtype == DType::kBFloat16) {
      LoadAs<Block, kOnce, BFloat16>(id, stride, logits);
    } else {
      LoadAs<Block, kOnce, Float16>(id, stride, logits);
    }
    if (shard.softcap == 0) return;
    JX_UNROLL
    for (float& x : logits) {
      if (x != -INFINITY) x = shard.softcap * tanhf(x * shard.inverse_softcap);
    }
  }

  // One logit, or 0 if this rank does not hold it.
  template <LogitsBlockLike Block>
  JX_DEVICE float LogitOf(int id) const {
    float logits[4] = {};
    if (Holds(id)) Load<Block>(id / 4 * 4, 0, logits);
    return Pick(logits, id);
  }

  template <LogitsBlockLike Block>
  JX_DEVICE void PrefetchChunk(int id) const {
    if (Holds(id)) Block::PrefetchLine(AddressOf(id));
  }

  // Run by a warp.
  template <LogitsBlockLike Block>
  JX_DEVICE void PrefetchTile(int tile) const {
    PrefetchChunk<Block>(shard.origin + tile * kTile + Block::Lane() * (kTile / Block::kLanes));
  }

 private:
  JX_HOST_DEVICE int itemsize() const { return shard.dtype == DType::kFloat32 ? 4 : 2; }
  JX_HOST_DEVICE const std::byte* AddressOf(int id) const {
    return shard.logits + (int64_t(index) * shard.width + (id - shard.first)) * itemsize();
  }

  template <LogitsBlockLike Block, bool kOnce, class Format, int N>
  JX_DEVICE void LoadAs(int id, int stride, float (&logits)[N]) const {
    using T = typename Block::template Number<Format>;
    using Bits = typename T::Bits;
    struct alignas(4 * sizeof(Bits)) Quad {
      Bits bits[4];
    };
    const Bits* from = reinterpret_cast<const Bits*>(shard.logits) +
                       (int64_t(index) * shard.width + (id - shard.first));
    if (shard.aligned && Holds(id) && Holds(id + (N / 4 - 1) * stride + 3)) {
      Quad quads[N / 4];
      JX_UNROLL
      for (int q = 0; q < N / 4; q++) {
        const Quad* quad = reinterpret_cast<const Quad*>(from + q * stride);
        quads[q] = kOnce ? Block::LoadOnce(quad) : *quad;
      }
      JX_UNROLL
      for (int i = 0; i < N; i++) logits[i] = T::Widen(quads[i / 4].bits[i % 4]);
      return;
    }
    // A tile at the shard's edge, which cuts no quad.
    if (N > 4 && shard.aligned && shard.end % 4 == 0) {
      Quad quads[N / 4] = {};
      JX_UNROLL
      for (int q = 0; q < N / 4; q++) {
        if (Holds(id + q * stride)) quads[q] = *reinterpret_cast<const Quad*>(from + q * stride);
      }
      JX_UNROLL
      for (int i = 0; i < N; i++) {
        logits[i] = Holds(id + i / 4 * stride) ? T::Widen(quads[i / 4].bits[i % 4]) : -INFINITY;
      }
      return;
    }
    JX_UNROLL
    for (int i = 0; i < N; i++) {
      const int offset = i / 4 * stride + i % 4;
      logits[i] = Holds(id + offset) ? T::Widen(from[offset]) : -INFINITY;
    }
  }
};

// One thread's share of a tile that its warp reads.
template <LogitsBlockLike Block, bool kOnce = false>
struct Tile {
  static constexpr int kSize = kTile / Block::kLanes;
  float logits[kSize];
  int start;

  JX_DEVICE Tile(const Row& row, int tile)
      : start(row.shard.origin + tile * kTile + Block::Lane() * 4) {
    row.Load<Block, kOnce>(start, 4 * Block::kLanes, logits);
  }
  JX_DEVICE int id(int i) const { return start + i / 4 * 4 * Block::kLanes + i % 4; }

  // The lowest id of this thread's that has this logit, or one past the tile.
  JX_DEVICE int IdWith(float logit) const {
    int offset = kTile;
    if constexpr (Block::kLanes == 1) {  // A minimum becomes vector code.
      for (int i = 0; i < kSize; i++) offset = Min(offset, logits[i] == logit ? i : kTile);
      return start + offset;
    }
    JX_UNROLL
    for (int i = kSize - 1; i >= 0; i--) {
      if (logits[i] == logit) offset = id(i) - start;
    }
    return start + offset;
  }
};

// For a thread that has a whole tile. The 16 running maxima become vector code, and one would not.
template <LogitsBlockLike Block, int N>
JX_DEVICE float TopOfWholeTile(const float (&logits)[N]) {
  constexpr int kWidth = 16;
  float tops[kWidth], top = -INFINITY;
  for (int j = 0; j < kWidth; j++) tops[j] = logits[j];
  int nans = 0;
  for (int i = 0; i < N; i += kWidth) {
    for (int j = 0; j < kWidth; j++) tops[j] = Block::Larger(tops[j], logits[i + j]);
  }
  for (float logit : logits) nans |= logit != logit;
  for (float each : tops) top = Block::Larger(top, each);
  return nans ? NaN() : top;
}

// A chunk that one thread reads.
template <LogitsBlockLike Block>
struct Chunk {
  static constexpr int kSize = kChunk;
  float logits[kSize];
  int start;

  JX_DEVICE Chunk(const Row& row, int id) : start(id) { row.Load<Block>(start, 4, logits); }
  JX_DEVICE int id(int i) const { return start + i; }
};

// Visits tiles `part`, `part + parts` and so on, but not those that lie wholly under `threshold`.
template <LogitsBlockLike Block, class Body>
JX_DEVICE void ForEachTile(const Row& row, Key threshold, int part, int parts, Body body) {
  const int warps = Block::Threads() / Block::kLanes, warp = Block::Thread() / Block::kLanes;
  const int step = warps * parts;
  JX_NO_UNROLL
  for (int first = part + warp * parts; first < row.shard.tiles; first += step * Block::kLanes) {
    const int own = first + Block::Lane() * step;
    uint32_t wanted =
        Block::Ballot(own < row.shard.tiles && row.summaries()[own].key() >= threshold);
    auto next = [&] { return first + (Block::BitWidth(wanted & -wanted) - 1) * step; };
    JX_NO_UNROLL
    while (wanted) {
      const int tile = next();
      wanted &= wanted - 1;
      if (wanted) row.PrefetchTile<Block>(next());
      body(Tile<Block>(row, tile));
    }
  }
}

struct alignas(16) ChunkMaxima {
  float of[kStrip / kChunk];
};

// What the tile statistics say of four chunks.
struct Strip {
  ChunkMaxima maxima;
  uint32_t noise_bounds;
  int index, id;
};

// Calls `choose(strip)` on one thread for each strip, then `visit(id)` for each chunk whose bit it
// set. `noise_bounds` is read only with `kNoisy`.
template <LogitsBlockLike Block, bool kNoisy, class Choose, class Visit>
JX_DEVICE void ForChosenChunks(const Row& row, Choose choose, Visit visit) {
  constexpr int kBatch = 4;
  const auto* maxima = Block::Opaque(reinterpret_cast<const ChunkMaxima*>(row.maxima()));
  const uint32_t* noise_bounds = kNoisy ? Block::Opaque(row.noise_bounds()) : nullptr;
  JX_NO_UNROLL
  for (int first = Block::Thread(); first < row.strips(); first += kBatch * Block::Threads()) {
    Strip batch[kBatch];
    JX_UNROLL
    for (int i = 0; i < kBatch; i++) {
      const int index = Min(first + i * Block::Threads(), row.strips() - 1);
      batch[i] = {maxima[index], kNoisy ? noise_bounds[index] : 0, index,
                  row.shard.origin + index * kStrip};
    }
    uint32_t chosen = 0;
    JX_UNROLL
    for (int i = 0; i < kBatch; i++) {
      if (first + i * Block::Threads() < row.strips()) chosen |= choose(batch[i]) << 4 * i;
    }
    JX_NO_UNROLL
    while (chosen) {
      const uint32_t bit = Block::BitWidth(chosen) - 1;
      visit(batch[0].id + bit / 4 * Block::Threads() * kStrip + bit % 4 * kChunk);
      chosen ^= 1 << bit;
    }
  }
}

template <LogitsBlockLike Block, class Body>
JX_DEVICE void ForEachStrip(const Row& row, Body body) {
  ForChosenChunks<Block, false>(
      row, [&](const Strip& strip) { return body(strip), 0u; }, [](int) {});
}

}  // namespace jx::logits
