// An all-gather along the last axis that keeps every bit, through the bulk region.
//
// The shard is cut into pieces, which the blocks take in turn. For each piece a block
//  1. writes it into every peer's inbox for that block, and into its own result;
//  2. signals each peer, and awaits each peer's signal;
//  3. copies the peers' pieces from its inbox to the result, and discards them.
// An inbox has two halves, used in turn. A peer signals a piece only after step 3 of the one
// before, so its signal also frees the other half. The inboxes are small enough to stay in cache,
// and the discard saves writing them back to memory.
#pragma once

#include "core/all_gather/unit.h"
#include "core/call.h"
#include "core/exchange.h"

namespace jx::all_gather {

struct Gather {
  const std::byte* shard;
  std::byte* whole;
  size_t units;                 // In the shard.
  uint32_t width, whole_width;  // Of a row, in units.
  int piece_shift;              // A piece has 2 to this power of units.
  int blocks;
  int unit_bytes;

  // Pieces have from `least` to `most` bytes, and at most `resident` blocks work on them.
  static Gather Plan(const Buffer& shard, const Buffer& whole, const Peers& peers, int resident,
                     size_t least, size_t most) {
    const size_t row = shard.dims.back() * shard.itemsize,
                 whole_row = whole.dims.back() * shard.itemsize;
    // Every rank must cut alike, so the addresses have no say. XLA aligns them.
    if (!IsAligned(shard.data) || !IsAligned(whole.data)) {
      throw std::invalid_argument("the operand is not aligned to 16 bytes");
    }
    const size_t unit = WithUnit(row | whole_row, [](auto unit) { return sizeof unit; });
    const size_t room = peers.layout.bulk_bytes / (2 * Max(1, peers.size - 1));
    size_t piece = least;
    while (2 * piece <= most && 2 * piece * resident <= Min(room, shard.nbytes())) piece *= 2;
    const size_t blocks = Min(CeilDiv(shard.nbytes(), piece), Min<size_t>(resident, room / piece));
    return {shard.data,
            whole.data,
            shard.nbytes() / unit,
            uint32_t(row / unit),
            uint32_t(whole_row / unit),
            __builtin_ctzll(piece / unit),
            Max(1, int(blocks)),
            int(unit)};
  }
};

// `Block::Discard(address, bytes)` is a barrier, after which those whole cache lines are dead.
template <BlockLike Block, class Unit>
JX_DEVICE void GatherPieces(const Gather& gather, const Peers& peers) {
  constexpr int kBatch = 4;
  Exchange<Block> exchange(peers);
  const int others = peers.size - 1, threads = Block::Threads();
  const uint32_t piece = 1u << gather.piece_shift;
  // Peer i is i + 1 ranks on, and knows this rank as its peer `others - 1 - i`.
  auto rank_of = [&](int i) {
    return peers.rank + 1 + i - (peers.rank + i < others ? 0 : others + 1);
  };

  int half = 0;
  size_t start = size_t(Block::Index()) * piece;
  JX_NO_UNROLL
  do {
    const uint32_t length = Min<size_t>(piece, gather.units - start);
    const size_t row = start / gather.width, inbox = (2 * Block::Index() + half) * others;
    const uint32_t column = start - row * gather.width;
    auto write = [&](int rank, uint32_t i, const Unit& unit) {
      const uint32_t down =
          gather.width >= piece ? column + i >= gather.width : (column + i) / gather.width;
      const uint32_t at = rank * gather.width + (column + i - down * gather.width);
      Unit* whole = reinterpret_cast<Unit*>(gather.whole) + (row + down) * gather.whole_width;
      if (at < gather.whole_width) Block::StoreOnce(whole + at, unit);
    };
    auto bulk = [&](int rank) {
      return reinterpret_cast<Unit*>(exchange.Bulk(rank)) + inbox * piece;
    };

    const Unit* shard = reinterpret_cast<const Unit*>(gather.shard) + start;
    JX_NO_UNROLL
    for (uint32_t at = Block::Thread(); at < length && exchange.ok(); at += kBatch * threads) {
      Unit units[kBatch] = {};
      JX_UNROLL
      for (int j = 0; j < kBatch; j++) {
        if (at + j * threads < length) units[j] = Block::LoadOnce(shard + at + j * threads);
      }
      JX_NO_UNROLL
      for (int peer = 0; peer < others; peer++) {
        Unit* to = bulk(rank_of(peer)) + (others - 1 - peer) * piece + at;
        JX_UNROLL
        for (int j = 0; j < kBatch; j++) {
          if (at + j * threads < length) to[j * threads] = units[j];
        }
      }
      JX_UNROLL
      for (int j = 0; j < kBatch; j++) {
        if (at + j * threads < length) write(peers.rank, at + j * threads, units[j]);
      }
    }

    // A thread that has seen a failure wrote nothing, so then nobody may signal.
    if (Block::All(exchange.ok())) {
      JX_NO_UNROLL
      for (int peer = Block::Thread(); peer < others; peer += threads) {
        exchange.Signal(rank_of(peer), inbox + others - 1 - peer);
      }
      JX_NO_UNROLL
      for (int peer = Block::Thread(); peer < others; peer += threads) {
        exchange.Await(inbox + peer, rank_of(peer));
      }
    }

    if (exchange.AwaitHandshake()) {
      const Unit* from = bulk(peers.rank);
      JX_NO_UNROLL
      for (uint32_t at = Block::Thread(); at < others * piece; at += kBatch * threads) {
        auto wanted = [&](uint32_t i) { return i < others * piece && (i & (piece - 1)) < length; };
        Unit units[kBatch] = {};
        JX_UNROLL
        for (int j = 0; j < kBatch; j++) {
          if (wanted(at + j * threads)) units[j] = from[at + j * threads];
        }
        JX_UNROLL
        for (int j = 0; j < kBatch; j++) {
          const uint32_t i = at + j * threads;
          if (wanted(i)) write(rank_of(i >> gather.piece_shift), i & (piece - 1), units[j]);
        }
      }
      Block::Discard(bulk(peers.rank), others * piece * sizeof(Unit));
    } else {
      Unit nan;
      memset(&nan, 0xff, sizeof nan);
      JX_NO_UNROLL
      for (uint32_t i = Block::Thread(); i < peers.size * length; i += threads) {
        write(i / length, i % length, nan);
      }
    }
    half ^= 1;
    start += size_t(Block::Count()) * piece;
  } while (start < gather.units);
}

}  // namespace jx::all_gather
