// The noise of Gumbel-max sampling: a function of a row's key and a token's global id alone.
// jax_ext/reference/_noise.py is the specification. One random word gives the least exponential
// of a chunk of 16 ids, and so a bound on the noise of all 16.
#pragma once

#include "core/logits/block.h"

namespace jx::logits {

inline constexpr int kChunk = 16;
inline constexpr int kStrip = 4 * kChunk;  // The ids whose chunks share one Philox call.

// Entry `index % 4`, by selects: a run-time subscript would move the array to local memory.
template <class T>
JX_HOST_DEVICE T Pick(const T (&four)[4], int index) {
  const T a = four[0], b = four[1], c = four[2], d = four[3];
  return index & 2 ? (index & 1 ? d : c) : (index & 1 ? b : a);
}

struct Noise {
  uint32_t key[4];

  // A byte for each of the four chunks from `id`, a multiple of kStrip, which bounds its noise. It
  // is the exponent and three more bits of the chunk's uniform, which is under its exponential.
  JX_HOST_DEVICE uint32_t NoiseBounds(int id) const {
    const Vector chunks = ChunkWords(id);
    uint32_t noise_bounds = 0;
    JX_UNROLL
    for (int c = 0; c < 4; c++) {
      noise_bounds |= (127 * 8 - (BitCast<uint32_t>(Uniform(chunks.words[c])) >> 20)) << 8 * c;
    }
    return noise_bounds;
  }

  // Whether a token of chunk c may score `least`, if none starts from more than `gap * scale`. Both
  // are in powers of 2. A chunk has 2^4 tokens, and the rest of the margin is for rough arithmetic.
  static JX_HOST_DEVICE bool MayReach(uint32_t noise_bounds, int c, float gap, float scale,
                                      float least) {
    // The byte, as eighths added to 4,096, takes no conversion.
    const float noise_bound = BitCast<float>(0x45800000 | (noise_bounds >> 8 * c & 0xff) << 8);
    return fmaf(gap, scale, noise_bound) >= least + (4096 - 4.01f);
  }

  // The same as a number: no token of chunk c scores more.
  static JX_HOST_DEVICE float Reach(uint32_t noise_bounds, int c, float gap, float scale) {
    return gap * scale + (float(noise_bounds >> 8 * c & 0xff) / 8 + 4.01f);
  }

  // A uniform that is independent of the noise, for `verify` to accept a draft by.
  JX_HOST_DEVICE float Coin() const { return Uniform(Philox(0, 2).words[0]); }

  // The noise of the four tokens from `id`, a multiple of 4.
  template <LogitsBlockLike Block>
  JX_DEVICE void OfQuad(int id, float (&noise)[4]) const {
    const uint32_t chunk = Pick(ChunkWords(id).words, uint32_t(id) / kChunk);
    const Vector own = OwnWords(id);
    JX_UNROLL
    for (int i = 0; i < 4; i++) noise[i] = Gumbel<Block>(id + i, chunk, own.words[i]);
  }

  template <LogitsBlockLike Block>
  JX_DEVICE float Of(int id) const {
    const uint32_t chunk = Pick(ChunkWords(id).words, uint32_t(id) / kChunk);
    return Gumbel<Block>(id, chunk, Pick(OwnWords(id).words, id));
  }

 private:
  JX_HOST_DEVICE Vector ChunkWords(uint32_t id) const { return Philox(id / kStrip, 0); }
  JX_HOST_DEVICE Vector OwnWords(uint32_t id) const { return Philox(id / 4, 1); }

  // Philox4x32-10.
  JX_HOST_DEVICE Vector Philox(uint32_t index, uint32_t level) const {
    uint32_t c0 = index, c1 = level, c2 = key[2], c3 = key[3];
    JX_UNROLL
    for (uint32_t round = 0; round < 10; round++) {
      const uint64_t p0 = uint64_t(c0) * 0xD2511F53u, p1 = uint64_t(c2) * 0xCD9E8D57u;
      c0 = uint32_t(p1 >> 32) ^ c1 ^ (key[0] + round * 0x9E3779B9u);
      c2 = uint32_t(p0 >> 32) ^ c3 ^ (key[1] + round * 0xBB67AE85u);
      c1 = uint32_t(p1);
      c3 = uint32_t(p0);
    }
    return {c0, c1, c2, c3};
  }

  static JX_HOST_DEVICE float Uniform(uint32_t word) {
    return fminf((float(word >> 4) + 0.5f) * 0x1p-28f, 1 - 0x1p-24f);
  }

  // -log(1 - u) to within a few units in the last place, with no branch.
  template <LogitsBlockLike Block>
  static JX_DEVICE float Exponential(uint32_t word) {
    const float u = Uniform(word);
    float series = 1.0f / 11;
    JX_UNROLL
    for (int n = 10; n > 0; n--) series = fmaf(series, u, 1.0f / n);
    const float direct = -kLn2 * Block::Log2(1 - u);
    return u < 0.25f ? series * u : direct;
  }

  template <LogitsBlockLike Block>
  static JX_DEVICE float Gumbel(uint32_t id, uint32_t chunk, uint32_t own) {
    const float least = Exponential<Block>(chunk) / kChunk, excess = Exponential<Block>(own);
    return -kLn2 * Block::Log2(chunk % kChunk == id % kChunk ? least : least + excess);
  }
};

// `[rows, length]` words of key, up to 4 a row.
struct RowKeys {
  const uint32_t* words = nullptr;
  int length = 0;
  uint32_t stream = 0;  // Ops with different streams get independent noise from one key.

  static RowKeys Of(const Buffer& keys, uint32_t stream = 0) {
    return {keys.as<uint32_t>(), int(keys.dims.back()), stream};
  }
  JX_HOST_DEVICE Noise operator[](int row) const {
    Noise noise;
    JX_UNROLL
    for (int i = 0; i < 4; i++) noise.key[i] = i < length ? words[size_t(row) * length + i] : 0;
    noise.key[3] ^= stream;
    return noise;
  }
};

}  // namespace jx::logits
