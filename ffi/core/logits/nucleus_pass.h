// `sample` in one launch, where top-p is the only filter and only the tokens are used. Each member
// of a team has a part of the row, and keeps that part's digest itself.
//  1. Each runs a race in its part. They trade their best logits, masses and best runners.
//  2. They trade the masses ahead of the leaders among those, unless what they have traded already
//     shows that the first is in the nucleus.
// `Race` says when both are repeated. The scores are then reckoned from the whole row's best logit.
#pragma once

#include "core/logits/draw.h"
#include "core/logits/nucleus_part.h"

namespace jx::logits {

inline constexpr int kMostMembers = 32;

// A wider vocabulary takes two launches.
inline constexpr int kWidestNucleusPass = 1 << 19;

template <CrewLike Crew, class Memory>
class NucleusClerk {
  using Clerk = typename Crew::Clerk;
  using Part = NucleusPart<typename Crew::Workers, Memory>;
  static constexpr int kEach = kMostMembers / Clerk::kLanes;  // Members a lane.

 public:
  JX_DEVICE NucleusClerk(const Part& part, Team<Clerk>& team, const RowFilters& filters,
                         const Noise& noise)
      : part_(part),
        team_(team),
        filters_(filters),
        from_(Distribution::Of(filters, noise)),
        checksum_(Min(filters.Checksum(noise), kSentinel - 1)) {}

  // The token, or -1. The workers have begun their summaries unasked, and end by being dismissed.
  JX_DEVICE int Draw() {
    if (Clerk::Lane() == 0) part_.memory.from = from_;
    if (Crew::kAlone || !part_.is_short()) part_.template MakeCeilings<Clerk>(from_.noise);
    if (Crew::kAlone) part_.Summarise(filters_.temperature);
    Crew::Meet();
    const PartSummary& own = part_.memory.summaries[worker()];
    from_.whole = Combine({own}, [&](int) { return is_worker(); });
    const PartSummary summary{
        from_.whole.top, from_.whole.top_id, from_.whole.tempered_mass,
        FromOrdered(Clerk::WarpMax(Ordered(own.bar))),
        Clerk::WarpSum(is_worker() ? own.light_mass * ShareOf(own, from_.whole.top) : 0)};
    if (Clerk::Lane() == 0) report() = {summary, {}, checksum_};
    from_.floor = FloorAt(-INFINITY);
    const int token = Decide();
    Ask({Errand::kDone});
    return token;
  }

 private:
  JX_DEVICE PartReport& report() const { return part_.memory.report; }
  JX_DEVICE int workers() const { return WarpCount<typename Crew::Workers>(); }
  JX_DEVICE int worker() const { return Min(Clerk::Lane(), workers() - 1); }
  JX_DEVICE bool is_worker() const { return Clerk::Lane() < workers(); }
  JX_DEVICE bool is_member(int i) const {
    return Clerk::Lane() + i * Clerk::kLanes < team_.members();
  }

  JX_DEVICE void Ask(const Errand& errand) const {
    if (Clerk::Lane() == 0) part_.memory.errand = errand, part_.memory.from.whole = from_.whole;
    Crew::Meet();
    if (errand.kind == Errand::kDone) return;
    if (Crew::kAlone) part_.Do(errand);
    Crew::Meet();
  }

  // What the part's masses are multiplied by, for them to count `top` as 1.
  JX_DEVICE float ShareOf(const PartSummary& part, float top) const {
    return Clerk::Exp2((ShiftFor(part.top) - ShiftFor(top)) * from_.exponent_scale);
  }

  template <int N, class Counts>
  JX_DEVICE LogitsSummary Combine(const PartSummary (&parts)[N], Counts counts) const {
    Key top = 0;
    float mass = 0;
    for (int i = 0; i < N; i++) top = counts(i) ? Max(top, parts[i].key()) : top;
    top = WarpBest<Clerk>(top);
    for (int i = 0; i < N; i++) {
      mass += counts(i) ? parts[i].mass * ShareOf(parts[i], ValueOf(top)) : 0;
    }
    return {ValueOf(top), IdOf(top), 0, Clerk::WarpSum(mass)};
  }

  JX_DEVICE int Decide() {
    const bool draws = filters_.temperature > 0 && from_.whole.top > -INFINITY;
    RaceAndTrade(from_.floor, draws ? Clerk::Log2(from_.whole.tempered_mass) - kField : INFINITY);
    PartSummary parts[kEach];
    for (int i = 0; i < kEach; i++) {
      parts[i] = reports_[i].summary;
      if (reports_[i].checksum != checksum_) parts[i].top = NaN();
    }
    from_.whole = Combine(parts, [&](int i) { return is_member(i); });
    if (!(team_.ok() && filters_.valid() && from_.whole.top > -INFINITY)) return -1;
    if (filters_.temperature == 0) return from_.whole.top_id;

    // The heaviest part's race had the highest `least`.
    float heaviest = 0;
    for (int i = 0; i < kEach; i++) {
      const float mass = parts[i].mass * ShareOf(parts[i], from_.whole.top);
      heaviest = is_member(i) ? Max(heaviest, mass) : heaviest;
    }
    heaviest = BitCast<float>(Clerk::WarpMax(BitCast<uint32_t>(heaviest)));
    Floors leaders = FindLeaders(Clerk::Log2(heaviest) - kField);
    const float mass = from_.whole.tempered_mass, limit = from_.Limit(mass);
    const Key first = leaders.of[0];
    if (first && MostFrom(first + 1) + mass * kMassMargin < limit) return IdOf(first);

    bool raced = true;
    auto find_leaders = [&](Key floor, float least) {
      if (!raced) RaceAndTrade(floor, least), leaders = FindLeaders(least);
      raced = false;
      return leaders;
    };
    const Key token = Race(team_, from_, {mass, limit}, find_leaders,
                           [&](const Floors& floors) { return MassFrom(floors); });
    return team_.ok() ? IdOf(token) : -1;
  }

  JX_DEVICE void RaceAndTrade(Key floor, float least) {
    Ask({Errand::kRace, least, {floor}});
    Podium podium;
    const Entrant* runners = part_.memory.runners[0];
    JX_NO_UNROLL
    for (int at = Clerk::Lane(); at < workers() * kPartRunners; at += Clerk::kLanes) {
      podium.Offer(runners[at], runners[at].Score(from_.whole.top, from_.inverse_temperature));
    }
    podium.ForBest<Clerk, kPartRunners>(
        [&](int place, const Entrant& it) { report().runners[place] = it; });
    Clerk::Sync();
    team_.Trade(report(), reports_);
  }

  // As `Leaders`. A member may have more runners under `least` or under its last, so the order
  // is known only down to there.
  JX_DEVICE Floors FindLeaders(float least) const {
    Key scores[kPartRunners * kEach], tokens[kPartRunners * kEach];
    Key known = FloorAt(least * kLn2), leader = 0;
    for (int i = 0; i < kEach; i++) {
      Key last = ~Key(0);
      JX_UNROLL
      for (int place = 0; place < kPartRunners; place++) {
        const Entrant& runner = reports_[i].runners[place];
        const int at = kPartRunners * i + place;
        scores[at] = is_member(i) ? runner.Standing(from_.whole.top, from_.inverse_temperature) : 0;
        tokens[at] = KeyOf(runner.logit, runner.id);
        last = Min(last, scores[at]);
      }
      known = Max(known, last);
    }
    known = WarpBest<Clerk>(known);
    Floors leaders;
    JX_UNROLL
    for (Key& next : leaders.of) {
      Key score = known - 1, token = 0;
      JX_UNROLL
      for (int i = 0; i < kPartRunners * kEach; i++) {
        if (scores[i] > score && tokens[i] > leader) score = scores[i], token = tokens[i];
      }
      next = leader = Max(leader, WarpBest<Clerk>(WarpBest<Clerk>(score) == score ? token : 0));
    }
    return leaders;
  }

  // A bound on the mass at or above `floor`, from the reports alone. A peaked row has few parts
  // that reach the floor, and in a flat one the floor is most often over every bar.
  JX_DEVICE float MostFrom(Key floor) const {
    float most = 0;
    for (int i = 0; i < kEach; i++) {
      const PartSummary& part = reports_[i].summary;
      const float mass = part.mass - (part.bar <= ValueOf(floor) ? part.light_mass : 0);
      most += is_member(i) && part.key() >= floor ? mass * ShareOf(part, from_.whole.top) : 0;
    }
    return Clerk::WarpSum(most);
  }

  JX_DEVICE Masses MassFrom(const Floors& floors) {
    Ask({Errand::kWeigh, 0, floors});
    const AddMasses add;
    Masses parts[kEach], total{};
    team_.Trade(Clerk::WarpReduce(is_worker() ? part_.memory.masses[worker()] : total, add), parts);
    for (int i = 0; i < kEach; i++) total = is_member(i) ? add(total, parts[i]) : total;
    return Clerk::WarpReduce(total, add);
  }

  const Part& part_;
  Team<Clerk>& team_;
  const RowFilters filters_;
  Distribution from_;  // Its `whole` is the part's until the first trade.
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
    int twins = Min(Max(resident / rows, CeilDiv(shard.tiles, most)), CeilDiv(shard.tiles, least));
    twins = Min(twins, Min(resident, kMostMembers / peers.size));
    const int tiles = CeilDiv(shard.tiles, twins);
    twins = CeilDiv(shard.tiles, tiles);
    const size_t slots = peers.layout.slots();
    const size_t round = peers.size * twins * sizeof(PartReport) / sizeof(Vector);
    const int inboxes = Min<size_t>(resident, slots / (2 * round));
    const int count = CeilDiv(rows, CeilDiv(rows, inboxes / twins)), blocks = count * twins;
    return {{shard.rows, blocks, twins, uint32_t(slots / blocks / 2)}, count, tiles};
  }

  // This block has one part of every `plan.count`-th row, from `first`.
  template <CrewLike Crew, class Memory>
  JX_DEVICE void Run(const Peers& peers, const Plan& plan, int first, int twin,
                     Memory& memory) const {
    const int begin = twin * plan.tiles, end = Min(begin + plan.tiles, shard.tiles);
    auto for_each_part = [&](auto body) {
      JX_NO_UNROLL
      for (int index = first; index < shard.rows; index += plan.count) {
        body(index,
             NucleusPart<typename Crew::Workers, Memory>{{shard, index}, begin, end, memory});
      }
    };
    if (!Crew::IsClerk()) {
      return for_each_part([&](int index, const auto& part) {
        const Noise noise = keys[index];
        part.Summarise(filters.temperature[index]);
        Crew::Meet();
        if (part.is_short()) part.template MakeCeilings<typename Crew::Workers>(noise);
        JX_NO_UNROLL
        while (true) {
          Crew::Meet();  // The clerk has named an errand.
          const Errand errand = memory.errand;
          if (errand.kind == Errand::kDone) break;
          part.Do(errand);
          Crew::Meet();
        }
      });
    }
    Team<typename Crew::Clerk> team(peers, plan.teams);
    for_each_part([&](int index, const auto& part) {
      const int token = NucleusClerk<Crew, Memory>(part, team, filters[index], keys[index]).Draw();
      if (Crew::Clerk::Lane() == 0 && twin == 0) tokens[index] = token;
    });
    if (shard.rows == 0) team.AwaitHandshake();
  }
};

}  // namespace jx::logits
