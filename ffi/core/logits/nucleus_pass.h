// `sample` in one launch, where top-p is the only filter and only the tokens are used. Each member
// of a team has a part of the row, and keeps that part's tile statistics itself.
//  1. Each runs a Gumbel-max round in its part. They all-gather their best logits, masses and best
//     candidates.
//  2. They all-gather the masses ahead of the leaders among those, unless what they have gathered
//     already shows that the first is in the nucleus.
// `RejectionSample` says when both are repeated. The scores are then reckoned from the whole row's
// best logit.
#pragma once

#include "core/logits/draw.h"
#include "core/logits/nucleus_part.h"

namespace jx::logits {

inline constexpr int kMostMembers = 32;

// A wider vocabulary takes two launches.
inline constexpr int kWidestNucleusPass = 1 << 19;

template <WarpRolesLike WarpRoles, class Memory>
class NucleusControl {
  using ControlWarp = typename WarpRoles::ControlWarp;
  using Part = NucleusPart<typename WarpRoles::Workers, Memory>;
  static constexpr int kEach = kMostMembers / ControlWarp::kLanes;  // Members a lane.

 public:
  JX_DEVICE NucleusControl(const Part& part, Team<ControlWarp>& team, const RowFilters& filters,
                           const Noise& noise)
      : part_(part),
        team_(team),
        filters_(filters),
        from_(Distribution::Of(filters, noise)),
        checksum_(Min(filters.Checksum(noise), kSentinel - 1)) {}

  // The token, or -1. The workers have begun their summaries unasked, and end by being dismissed.
  JX_DEVICE int Draw() {
    if (ControlWarp::Lane() == 0) part_.memory.from = from_;
    if (WarpRoles::kAlone || !part_.is_short())
      part_.template MakeNoiseBounds<ControlWarp>(from_.noise);
    if (WarpRoles::kAlone) part_.Summarise(filters_.temperature);
    WarpRoles::SyncRoles();
    const PartSummary& own = part_.memory.summaries[worker()];
    from_.whole = Combine({own}, [&](int) { return is_worker(); });
    const PartSummary summary{
        from_.whole.top, from_.whole.top_id, from_.whole.tempered_mass,
        FromOrdered(ControlWarp::WarpMax(Ordered(own.bar))),
        ControlWarp::WarpSum(is_worker() ? own.light_mass * ShareOf(own, from_.whole.top) : 0)};
    if (ControlWarp::Lane() == 0) report() = {summary, {}, checksum_};
    from_.threshold = ThresholdAt(-INFINITY);
    const int token = Decide();
    Ask({Command::kDone});
    return token;
  }

 private:
  JX_DEVICE PartReport& report() const { return part_.memory.report; }
  JX_DEVICE int workers() const { return WarpCount<typename WarpRoles::Workers>(); }
  JX_DEVICE int worker() const { return Min(ControlWarp::Lane(), workers() - 1); }
  JX_DEVICE bool is_worker() const { return ControlWarp::Lane() < workers(); }
  JX_DEVICE bool is_member(int i) const {
    return ControlWarp::Lane() + i * ControlWarp::kLanes < team_.members();
  }

  JX_DEVICE void Ask(const Command& command) const {
    if (ControlWarp::Lane() == 0)
      part_.memory.command = command, part_.memory.from.whole = from_.whole;
    WarpRoles::SyncRoles();
    if (command.kind == Command::kDone) return;
    if (WarpRoles::kAlone) part_.Do(command);
    WarpRoles::SyncRoles();
  }

  // What the part's masses are multiplied by, for them to count `top` as 1.
  JX_DEVICE float ShareOf(const PartSummary& part, float top) const {
    return ControlWarp::Exp2((ShiftFor(part.top) - ShiftFor(top)) * from_.exponent_scale);
  }

  template <int N, class Counts>
  JX_DEVICE LogitsSummary Combine(const PartSummary (&parts)[N], Counts counts) const {
    Key top = 0;
    float mass = 0;
    for (int i = 0; i < N; i++) top = counts(i) ? Max(top, parts[i].key()) : top;
    top = WarpBest<ControlWarp>(top);
    for (int i = 0; i < N; i++) {
      mass += counts(i) ? parts[i].mass * ShareOf(parts[i], ValueOf(top)) : 0;
    }
    return {ValueOf(top), IdOf(top), 0, ControlWarp::WarpSum(mass)};
  }

  JX_DEVICE int Decide() {
    const bool draws = filters_.temperature > 0 && from_.whole.top > -INFINITY;
    ScoreAndGather(from_.threshold,
                   draws ? ControlWarp::Log2(from_.whole.tempered_mass) - kField : INFINITY);
    PartSummary parts[kEach];
    for (int i = 0; i < kEach; i++) {
      parts[i] = reports_[i].summary;
      if (reports_[i].checksum != checksum_) parts[i].top = NaN();
    }
    from_.whole = Combine(parts, [&](int i) { return is_member(i); });
    if (!(team_.ok() && filters_.valid() && from_.whole.top > -INFINITY)) return -1;
    if (filters_.temperature == 0) return from_.whole.top_id;

    // The heaviest part's Gumbel-max round had the highest `least`.
    float heaviest = 0;
    for (int i = 0; i < kEach; i++) {
      const float mass = parts[i].mass * ShareOf(parts[i], from_.whole.top);
      heaviest = is_member(i) ? Max(heaviest, mass) : heaviest;
    }
    heaviest = BitCast<float>(ControlWarp::WarpMax(BitCast<uint32_t>(heaviest)));
    Thresholds leaders = FindLeaders(ControlWarp::Log2(heaviest) - kField);
    const float mass = from_.whole.tempered_mass, limit = from_.Limit(mass);
    const Key first = leaders.of[0];
    if (first && MostFrom(first + 1) + mass * kMassMargin < limit) return IdOf(first);

    bool raced = true;
    auto find_leaders = [&](Key threshold, float least) {
      if (!raced) ScoreAndGather(threshold, least), leaders = FindLeaders(least);
      raced = false;
      return leaders;
    };
    const Key token =
        RejectionSample(team_, from_, {mass, limit}, find_leaders,
                        [&](const Thresholds& thresholds) { return MassFrom(thresholds); });
    return team_.ok() ? IdOf(token) : -1;
  }

  JX_DEVICE void ScoreAndGather(Key threshold, float least) {
    Ask({Command::kScore, least, {threshold}});
    TopCandidates best;
    const Candidate* candidates = part_.memory.candidates[0];
    JX_NO_UNROLL
    for (int at = ControlWarp::Lane(); at < workers() * kPartCandidates;
         at += ControlWarp::kLanes) {
      best.Offer(candidates[at], candidates[at].Score(from_.whole.top, from_.inverse_temperature));
    }
    best.ForBest<ControlWarp, kPartCandidates>(
        [&](int place, const Candidate& it) { report().candidates[place] = it; });
    ControlWarp::Sync();
    team_.GatherInWarp(report(), reports_);
  }

  // As `Leaders`. A member may have more candidates under `least` or under its last, so the order
  // is known only down to there.
  JX_DEVICE Thresholds FindLeaders(float least) const {
    Key scores[kPartCandidates * kEach], tokens[kPartCandidates * kEach];
    Key known = ThresholdAt(least * kLn2), leader = 0;
    for (int i = 0; i < kEach; i++) {
      Key last = ~Key(0);
      JX_UNROLL
      for (int place = 0; place < kPartCandidates; place++) {
        const Candidate& candidate = reports_[i].candidates[place];
        const int at = kPartCandidates * i + place;
        scores[at] =
            is_member(i) ? candidate.Standing(from_.whole.top, from_.inverse_temperature) : 0;
        tokens[at] = KeyOf(candidate.logit, candidate.id);
        last = Min(last, scores[at]);
      }
      known = Max(known, last);
    }
    known = WarpBest<ControlWarp>(known);
    Thresholds leaders;
    JX_UNROLL
    for (Key& next : leaders.of) {
      Key score = known - 1, token = 0;
      JX_UNROLL
      for (int i = 0; i < kPartCandidates * kEach; i++) {
        if (scores[i] > score && tokens[i] > leader) score = scores[i], token = tokens[i];
      }
      next = leader =
          Max(leader, WarpBest<ControlWarp>(WarpBest<ControlWarp>(score) == score ? token : 0));
    }
    return leaders;
  }

  // A bound on the mass at or above `threshold`, from the reports alone. A peaked row has few parts
  // that reach the threshold, and in a flat one the threshold is most often over every bar.
  JX_DEVICE float MostFrom(Key threshold) const {
    float most = 0;
    for (int i = 0; i < kEach; i++) {
      const PartSummary& part = reports_[i].summary;
      const float mass = part.mass - (part.bar <= ValueOf(threshold) ? part.light_mass : 0);
      most += is_member(i) && part.key() >= threshold ? mass * ShareOf(part, from_.whole.top) : 0;
    }
    return ControlWarp::WarpSum(most);
  }

  JX_DEVICE Masses MassFrom(const Thresholds& thresholds) {
    Ask({Command::kWeigh, 0, thresholds});
    const AddMasses add;
    Masses parts[kEach], total{};
    team_.GatherInWarp(
        ControlWarp::WarpReduce(is_worker() ? part_.memory.masses[worker()] : total, add), parts);
    for (int i = 0; i < kEach; i++) total = is_member(i) ? add(total, parts[i]) : total;
    return ControlWarp::WarpReduce(total, add);
  }

  const Part& part_;
  Team<ControlWarp>& team_;
  const RowFilters filters_;
  Distribution from_;  // Its `whole` is the part's until the first all-gather.
  const uint32_t checksum_;
  PartReport reports_[kEach];
};

struct NucleusPass {
  Shard shard;
  Filters filters;
  RowKeys keys;
  int* tokens;

  static NucleusPass Of(const Call& call, const Peers& peers) {
    if (call[setting::logprobs] != Logprobs::kUnused || call[setting::listed] ||
        call[in::logits].dims.back() * peers.size > kWidestNucleusPass) {
      throw std::invalid_argument("the sampler nucleus_pass has no log-probabilities or wide rows");
    }
    return {Shard::Of(call, peers), Filters::Of(call), RowKeys::Of(call[in::keys]),
            call[out::token].as<int>()};
  }

  struct Plan {
    Teams teams;
    int count, tiles;  // Teams, and tiles in a part.
  };

  // `resident` blocks fit on the device at once. A part has `least` to `most` tiles if it can.
  Plan PlanFor(const Peers& peers, int resident, int least, int most) const {
    const int rows = Max(1, shard.rows);
    int blocks_per_row =
        Min(Max(resident / rows, CeilDiv(shard.tiles, most)), CeilDiv(shard.tiles, least));
    blocks_per_row = Min(blocks_per_row, Min(resident, kMostMembers / peers.size));
    const int tiles = CeilDiv(shard.tiles, blocks_per_row);
    blocks_per_row = CeilDiv(shard.tiles, tiles);
    const size_t slots = peers.layout.slots();
    const size_t round = peers.size * blocks_per_row * sizeof(PartReport) / sizeof(Vector);
    const int inboxes = Min<size_t>(resident, slots / (2 * round));
    const int count = CeilDiv(rows, CeilDiv(rows, inboxes / blocks_per_row)),
              blocks = count * blocks_per_row;
    return {{shard.rows, blocks, blocks_per_row, uint32_t(slots / blocks / 2)}, count, tiles};
  }

  // This block has one part of every `plan.count`-th row, from `first`.
  template <WarpRolesLike WarpRoles, class Memory>
  JX_DEVICE void Run(const Peers& peers, const Plan& plan, int first, int block_in_row,
                     Memory& memory) const {
    const int begin = block_in_row * plan.tiles, end = Min(begin + plan.tiles, shard.tiles);
    auto for_each_part = [&](auto body) {
      JX_NO_UNROLL
      for (int index = first; index < shard.rows; index += plan.count) {
        body(index,
             NucleusPart<typename WarpRoles::Workers, Memory>{{shard, index}, begin, end, memory});
      }
    };
    if (!WarpRoles::IsControlWarp()) {
      return for_each_part([&](int index, const auto& part) {
        const Noise noise = keys[index];
        part.Summarise(filters.temperature[index]);
        WarpRoles::SyncRoles();
        if (part.is_short()) part.template MakeNoiseBounds<typename WarpRoles::Workers>(noise);
        JX_NO_UNROLL
        while (true) {
          WarpRoles::SyncRoles();  // The control warp has named a command.
          const Command command = memory.command;
          if (command.kind == Command::kDone) break;
          part.Do(command);
          WarpRoles::SyncRoles();
        }
      });
    }
    Team<typename WarpRoles::ControlWarp> team(peers, plan.teams);
    for_each_part([&](int index, const auto& part) {
      const int token =
          NucleusControl<WarpRoles, Memory>(part, team, filters[index], keys[index]).Draw();
      if (WarpRoles::ControlWarp::Lane() == 0 && block_in_row == 0) tokens[index] = token;
    });
    if (shard.rows == 0) team.AwaitHandshake();
  }
};

}  // namespace jx::logits
