// One block's look at a part of a row, with no word from other blocks: its best logit, and the
// tokens with the best noisy scores.
#pragma once

#include "core/logits/filters.h"
#include "core/logits/list.h"
#include "core/logits/warp_roles.h"

namespace jx::logits {

// A score is made from a logit's distance to the row's best, which a part does not know. So the
// terms are kept apart.
struct Candidate {
  float logit, noise;
  int id;

  JX_HOST_DEVICE float Score(float top, float inverse_temperature) const {
    return (fminf(logit, kLargest) - ShiftFor(top)) * inverse_temperature + noise;
  }
  JX_HOST_DEVICE Key Standing(float top, float inverse_temperature) const {
    return KeyOf(Score(top, inverse_temperature), id);
  }
};

// A candidate as it is sent.
struct alignas(16) Entry {
  Candidate candidate;
  uint32_t word;
};

// A thread's best two. They may tie, or be the other way round once the row's best is known.
struct TopCandidates {
  Candidate first{-INFINITY, 0, kLastId}, second = first;
  float first_score = -INFINITY, second_score = -INFINITY;

  JX_HOST_DEVICE void Offer(const Candidate& candidate, float score) {
    if (score > first_score) {
      second = first, second_score = first_score;
      first = candidate, first_score = score;
    } else if (score > second_score) {
      second = candidate, second_score = score;
    }
  }

  // The four tokens from `id`, if they are at or above `threshold`.
  JX_HOST_DEVICE void Offer(int id, const float (&logits)[4], const float (&noises)[4], float top,
                            float inverse_temperature, Key threshold = 0) {
    JX_UNROLL
    for (int i = 0; i < 4; i++) {
      const Candidate candidate{logits[i], noises[i], id + i};
      const bool kept = KeyOf(logits[i], id + i) >= threshold;
      Offer(candidate, kept ? candidate.Score(top, inverse_temperature) : -INFINITY);
    }
  }

  JX_HOST_DEVICE void Rescore(float top, float inverse_temperature) {
    first_score = first.Score(top, inverse_temperature);
    second_score = second.Score(top, inverse_temperature);
  }

  // Calls `award(place, candidate)` on one lane for each of the warp's best few. Once a lane has
  // had two places its second takes all the rest, since its third is not known.
  template <LogitsBlockLike Block, int kPlaces = 2, class Award>
  JX_DEVICE void ForBest(Award award) {
    JX_UNROLL
    for (int place = 0; place < kPlaces; place++) {
      const uint32_t own = Ordered(first_score),
                     holders = Block::Ballot(own == Block::WarpMax(own));
      if (Block::Lane() != Block::BitWidth(holders) - 1) continue;
      award(place, first);
      first = second, first_score = second_score;
    }
  }
};

// A part is read in stretches of at most this many tiles.
inline constexpr int kStretch = 128;

struct StretchMemory {
  ChunkMaxima strips[kStretch * kStripsPerTile];
  uint16_t chunks[kStretch * kChunksPerTile];
  uint32_t count;
};

JX_HOST_DEVICE int IdOfQuad(int origin, const uint16_t* chunks, int quad) {
  return origin + chunks[quad / 4] * kChunk + quad % 4 * 4;
}

template <LogitsBlockLike Block>
JX_DEVICE float TopOfQuad(const float* four) {
  return Block::LargerOrNaN(Block::LargerOrNaN(four[0], four[1]),
                            Block::LargerOrNaN(four[2], four[3]));
}

struct Unseen {
  JX_HOST_DEVICE void operator()(const auto&, float) const {}
};

// The best token of this thread's share of tiles `begin` to `end - 1`, as a key. A NaN comes before
// all. If there are `maxima`, it fills them. `see(tile, top)` gets each tile's share, and its best.
template <LogitsBlockLike Block, class See = Unseen>
JX_DEVICE Key BestOfTiles(const Row& row, int begin, int end, float* maxima, See see = {}) {
  Key best = 0;
  JX_NO_UNROLL
  for (int index = begin + WarpIndex<Block>(); index < end; index += WarpCount<Block>()) {
    const Tile<Block> tile(row, index);
    float quads[tile.kSize / 4], top = -INFINITY;
    JX_UNROLL
    for (int q = 0; q < tile.kSize / 4; q++) {
      quads[q] = TopOfQuad<Block>(tile.logits + 4 * q);
      if (Block::kLanes > 1) top = Block::LargerOrNaN(top, quads[q]);
    }
    if (Block::kLanes == 1) top = TopOfWholeTile<Block>(tile.logits);
    if (maxima) Block::StoreChunkMaxima(quads, maxima + (index - begin) * kChunksPerTile);
    // A thread with whole tiles looks for the id only in the few that take the lead.
    if (Block::kLanes > 1 || KeyOf(top, tile.start) > best) {
      best = Max(best, KeyOf(top, tile.IdWith(top)));
    }
    see(tile, top);
  }
  return best;
}

// The same with the id of the first NaN, if there is one.
template <LogitsBlockLike Block>
JX_DEVICE Key ArgmaxOfTiles(const Row& row, int begin, int end) {
  int first_nan = kLastId;
  const Key best = BestOfTiles<Block>(row, begin, end, nullptr, [&](const auto& tile, float top) {
    if (top == top) return;
    JX_UNROLL
    for (int i = 0; i < Tile<Block>::kSize; i++) {
      if (tile.logits[i] != tile.logits[i]) first_nan = Min(first_nan, tile.id(i));
    }
  });
  return first_nan == kLastId ? best : KeyOf(NaN(), first_nan);
}

// Scores every token of those tiles, which is quickest where a thread has only a quad or two.
// Returns the warp's best token, from which the top candidates' scores are reckoned.
template <LogitsBlockLike Block>
JX_DEVICE Key ScoreAll(const Row& row, int begin, int end, const Noise& noise, float temperature,
                       TopCandidates& candidates) {
  const int origin = row.shard.origin;
  Key best = 0;
  JX_NO_UNROLL
  for (int id = origin + begin * kTile + 4 * Block::Thread(); id < origin + end * kTile;
       id += 4 * Block::Threads()) {
    float logits[4], noises[4];
    row.Load<Block>(id, 0, logits);
    noise.OfQuad<Block>(id, noises);
    const float top = TopOfQuad<Block>(logits), inverse = 1 / UsableTemperature(temperature);
    const int place = logits[0] == top ? 0 : logits[1] == top ? 1 : logits[2] == top ? 2 : 3;
    best = Max(best, WarpBest<Block>(KeyOf(top, id + place)));
    if (candidates.first_score > -INFINITY) candidates.Rescore(ValueOf(best), inverse);
    candidates.Offer(id, logits, noises, ValueOf(best), inverse);
  }
  return best;
}

// Offers `candidates` every token of a stretch that could be among its best. `top` is the best
// logit so far. `memory.strips` has the stretch's maxima, which become bounds on its scores.
//
// The chunks that could score nearly the most go first. The best score among them then rules out
// almost all others.
template <LogitsBlockLike Block>
JX_DEVICE void ScoreStretch(const Row& row, int begin, int end, const Noise& noise,
                            float temperature, float top, StretchMemory& memory,
                            TopCandidates& candidates) {
  const float inverse = 1 / UsableTemperature(temperature), scale = ExponentScale(temperature);
  const int origin = row.shard.origin + begin * kTile, strips = (end - begin) * kStripsPerTile;
  candidates.Rescore(top, inverse);
  auto for_each_strip = [&](auto body) {
    JX_NO_UNROLL
    for (int s = Block::Thread(); s < strips; s += Block::Threads()) body(s, memory.strips[s].of);
  };

  float most = -INFINITY;
  for_each_strip([&](int s, float (&four)[4]) {
    const uint32_t noise_bounds = noise.NoiseBounds(origin + s * kStrip);
    JX_UNROLL
    for (int c = 0; c < 4; c++) {
      four[c] = Noise::Reach(noise_bounds, c, fminf(four[c], kLargest) - ShiftFor(top), scale);
      most = Block::Larger(most, four[c]);
    }
  });
  float least = ValueOf(Block::Best(ThresholdAt(most))) - 5, seen = INFINITY;  // In powers of 2.
  JX_NO_UNROLL
  while (true) {
    // The best logit scores more than this, whatever its noise.
    least = fmaxf(least, -5);
    const int chunks = Append<Block>(memory, 0, [&](auto next) {
      for_each_strip([&](int s, const float (&four)[4]) {
        JX_UNROLL
        for (int c = 0; c < 4; c++) {
          if (four[c] >= least && four[c] < seen) memory.chunks[next()] = 4 * s + c;
        }
      });
    });
    JX_NO_UNROLL
    for (int quad = Block::Thread(); quad < 4 * chunks; quad += Block::Threads()) {
      const int id = IdOfQuad(origin, memory.chunks, quad);
      float logits[4], noises[4];
      row.Load<Block>(id, 0, logits);
      noise.OfQuad<Block>(id, noises);
      candidates.Offer(id, logits, noises, top, inverse);
    }
    const Key best = Block::Best(ThresholdAt(candidates.first_score));
    const float reached = fmaxf(ValueOf(best) * kLog2E, -5);
    if (reached >= least) return;
    seen = least, least = reached;
  }
}

}  // namespace jx::logits
