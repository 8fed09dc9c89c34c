// A block at work on a row: its shared memory, and the sums that it makes with its team.
#pragma once

#include "core/logits/masses.h"
#include "core/logits/team.h"

namespace jx::logits {

inline constexpr int kLongestList = 1024;
inline constexpr int kItems = 2 * kLongestList, kListedChunks = 2048, kBins = 1024, kParts = 32;

// A token in a list. `key` is made of its id and either its logit or its noisy score.
struct alignas(16) Item {
  Key key;
  float logit;
  uint32_t padding;

  JX_HOST_DEVICE int id() const { return IdOf(key); }
};

// What a rank first tells the others about a row.
struct RowReport {
  LogitsSummary summary;
  uint32_t checksum;  // Of the row's traced arguments, which steer the rounds that follow.
  float logit;        // For `log_probs`: the target's, if this rank holds it.
  uint32_t padding[2];
};

inline constexpr int kReportLength = sizeof(RowReport) / sizeof(Vector);

// Some tokens of one member: how many, and the first and last of them.
struct alignas(16) Extent {
  Key low, high;
  int count;
  uint32_t padding[3];
};

// Every function that uses a part of this passes a barrier after its last read of it, except that
// the list in `items` is left for the caller.
struct Scratch {
  Item items[kItems];
  int chunks[kListedChunks];
  alignas(16) uint32_t bins[kBins];
  union {
    RowReport reports[kMaxRanks];
    Masses masses[kMaxRanks];
    Item marks[kMaxRanks];
    Extent extents[kMaxRanks];
  };
  LogitsSummary parts[kParts];
  uint32_t count;
  uint32_t bin, before, through;
};

template <LogitsBlockLike Block>
struct RowBlock {
  Row row;
  Team<Block>& team;
  Scratch& scratch;

  // The report on the whole row, with the same bits on every rank. Its summary has a NaN after a
  // failure, or if the ranks' checksums differ. Nothing may read the tile statistics before this.
  // `scans` says that the strips are read next.
  JX_DEVICE RowReport Summarise(float scale, bool scans, uint32_t checksum = 0,
                                float logit = 0) const {
    const int tiles = row.shard.tiles, each = Max(32u, CeilDiv(uint32_t(tiles), kParts));
    const int parts = CeilDiv(tiles, each), warps = Block::Threads() / Block::kLanes;
    const LogitsSummary* summaries = Block::Opaque(row.summaries());
    RowReport report{{}, Min(checksum, kSentinel - 1), logit};
    Block::AwaitStats();
    JX_NO_UNROLL
    for (int part = uint32_t(Block::Thread()) / Block::kLanes; part < parts; part += warps) {
      const LogitsSummary sum = Combine([&](int i) { return summaries[part * each + i]; },
                                        Min(each, tiles - part * each), scale);
      if (Block::Lane() == 0) scratch.parts[part] = sum;
    }
    if (scans) {
      Block::Prefetch(row.maxima(), row.strips() * sizeof(ChunkMaxima));
      if (row.shard.noise_bounds)
        Block::Prefetch(row.noise_bounds(), row.strips() * sizeof(uint32_t));
    }
    Block::Sync();
    if (Block::Thread() < Block::kLanes) {
      report.summary = parts == 1 ? scratch.parts[0]
                                  : Combine([&](int i) { return scratch.parts[i]; }, parts, scale);
    }
    const RowReport* all = scratch.reports;
    if (team.ranks() == 1) {
      if (Block::Thread() == 0) scratch.reports[0] = report;
      team.AwaitHandshake();
      report.summary = all->summary;
    } else {
      team.Gather(report, scratch.reports);
      auto part = [&](int rank) {
        LogitsSummary summary = all[rank].summary;
        if (all[rank].checksum != report.checksum) summary.mass = NaN();
        return summary;
      };
      report.summary = Combine(part, team.ranks(), scale);
      report.logit = 0;
      JX_NO_UNROLL
      for (int rank = 0; rank < team.ranks(); rank++) report.logit += all[rank].logit;
    }
    Block::Sync();
    if (!team.ok()) report.summary.mass = NaN();
    return report;
  }

  // For each threshold, the mass of the tokens at or above it in the whole row. The first is
  // lowest.
  JX_DEVICE Masses MassFrom(const Thresholds& thresholds, float shift, float scale) const {
    MassSums sums(thresholds, shift, scale);
    ForEachTile<Block>(row, thresholds.of[0], team.block_in_row(), team.blocks_per_row(),
                       [&](const Tile<Block>& tile) { sums.Add<Block>(tile); });
    const AddMasses add;
    Masses total = Block::Reduce(sums.own(), add);
    if (team.members() == 1) return total;
    team.Gather(total, scratch.masses);
    total = {};
    JX_NO_UNROLL
    for (int member = Block::Lane(); member < team.members(); member += Block::kLanes) {
      total = add(total, scratch.masses[member]);
    }
    Block::Sync();
    return Block::WarpReduce(total, add);
  }

 private:
  // Run by a warp, so that the order of the sums does not depend on the size of the block.
  template <class Parts>
  static JX_DEVICE LogitsSummary Combine(Parts parts, int count, float scale) {
    const bool idle = Block::Lane() >= count;
    const LogitsSummary first = parts(Min(Block::Lane(), count - 1));
    auto for_the_rest = [&](auto body) {
      JX_NO_UNROLL
      for (int i = Block::Lane() + Block::kLanes; i < count; i += Block::kLanes) body(parts(i));
    };
    Key top = first.key();
    for_the_rest([&](const LogitsSummary& part) { top = Max(top, part.key()); });
    top = WarpBest<Block>(top);

    LogitsSummary whole{ValueOf(top), IdOf(top), 0, 0};
    auto add = [&](const LogitsSummary& part) {
      const float gap = idle ? -INFINITY : part.shift() - whole.shift();
      whole.mass = fmaf(part.mass, Block::Exp2(gap * kLog2E), whole.mass);
      whole.tempered_mass = fmaf(part.tempered_mass, Block::Exp2(gap * scale), whole.tempered_mass);
    };
    add(first);
    for_the_rest(add);
    whole.mass = Block::WarpSum(whole.mass);
    whole.tempered_mass = Block::WarpSum(whole.tempered_mass);
    return whole;
  }
};

// The second launch of a logits op: `op(block)` for each row of this block's team.
// The exchange and the op's settings are read before the statistics pass is awaited. That is sound
// because the launch just before is always this call's statistics pass, which began after all
// earlier work ended.
template <LogitsBlockLike Block, class Op>
JX_DEVICE void ForEachRow(const Op& op, const Peers& peers, const Teams& teams, Scratch& scratch) {
  Team<Block> team(peers, teams);
  JX_NO_UNROLL
  for (int row = Block::Index() / teams.blocks_per_row; row < teams.rows;
       row += teams.blocks / teams.blocks_per_row) {
    op(RowBlock<Block>{{op.stats.shard, row}, team, scratch});
  }
  if (teams.rows == 0) team.AwaitHandshake();
}

}  // namespace jx::logits
