// `sample` in one launch, where no row has a filter and only the tokens are used.
//  1. Each block scans a part of a row, and sends what it found to every rank, its own too.
//  2. The block of the row's last part receives all of that, and picks the token.
// A slot is used once, and a block waits only for blocks whose index is at most its own.
#pragma once

#include "core/logits/part_scan.h"

namespace jx::logits {

// The control warp receives the parts of a row, over all ranks, in a few sweeps of its lanes.
inline constexpr int kWidestSweep = 32;

// Which tokens get noise. With `kNone`, the temperature is known to be 0. `kArgmax` is for
// `setting::argmax`. It has no filters, and takes a NaN or -inf for a token like any other.
enum class Scored { kNone, kAll, kFew, kArgmax };

// One launch's rows.
struct Parts {
  int begin, end;
  int each, tiles;  // Parts in a row, and tiles in a part.
  int at_once;      // Rows.
  int width;        // Parts in a sweep. It is a multiple of W, so a lane awaits a single rank.
  int row_slots;

  // As many rows from `begin` as there are slots for. `resident` blocks fit on the device at once,
  // and a part has at least `least` tiles.
  static Parts Plan(const Shard& shard, int begin, const Peers& peers, int resident, int least,
                    int sweeps) {
    const int abreast = kWidestSweep / peers.size;
    const int most = Max(1, Min(sweeps * abreast, resident / Max(1, shard.rows)));
    const int tiles = Max(least, CeilDiv(shard.tiles, most)), each = CeilDiv(shard.tiles, tiles);
    const int width = Min(each, abreast) * peers.size,
              row_slots = 2 * CeilDiv(each, abreast) * width;
    const int rows = Min<size_t>(shard.rows - begin, peers.layout.slots() / row_slots);
    return {begin, begin + rows, each, tiles, Max(1, Min(rows, resident / each)), width, row_slots};
  }
};

template <Scored kScored>
struct OnePass {
  static constexpr bool kDraws = kScored == Scored::kAll || kScored == Scored::kFew;
  static constexpr bool kArgmax = kScored == Scored::kArgmax;
  static constexpr int kSweeps = kScored == Scored::kFew ? 1 : 4;
  // What a warp or a part found. With draws it is its best two, whose words are the checksum and
  // its best logit. Without, it is its best token and the checksum.
  static constexpr int kLength = kDraws ? 2 : 1;

  struct NoMemory {};
  struct Memory {
    Entry found[2][kMostWorkers][kLength];  // For this row and the next.
    Entry received[kDraws ? kSweeps * kLength : 1][kWidestSweep];
    std::conditional_t<kScored == Scored::kFew, StretchMemory, NoMemory> stretch;
  };

  Shard shard;
  Filters filters;
  RowKeys keys;
  int* tokens;

  static OnePass Of(const Call& call, const Peers& peers) {
    if (kArgmax) return {Shard::Of(call, peers), {}, {}, call[out::ids].as<int>()};
    if (call[setting::logprobs] != Logprobs::kUnused || call[setting::listed] ||
        call[setting::filters] != Filtering::kNone) {
      throw std::invalid_argument("the sampler one_pass has no filters or log-probabilities");
    }
    return {Shard::Of(call, peers), Filters::Of(call), RowKeys::Of(call[in::keys]),
            call[out::token].as<int>()};
  }

  Parts Plan(int begin, const Peers& peers, int resident, int least) const {
    return Parts::Plan(shard, begin, peers, resident, least, kSweeps);
  }

  // This block has one part of every `parts.at_once`-th row, from the `first` of the launch.
  template <WarpRolesLike WarpRoles>
  JX_DEVICE void Run(const Peers& peers, const Parts& parts, int first, int part,
                     Memory& memory) const {
    using ControlWarp = typename WarpRoles::ControlWarp;
    auto for_each_row = [&](auto body) {
      JX_NO_UNROLL
      for (int index = parts.begin + first, turn = 0; index < parts.end;
           index += parts.at_once, turn ^= 1) {
        body(index, memory.found[turn]);
      }
    };
    auto scan = [&](int index, auto& found) {
      const int begin = part * parts.tiles, end = Min(begin + parts.tiles, shard.tiles);
      Scan<typename WarpRoles::Workers>({shard, index}, begin, end, memory, found);
      WarpRoles::SyncRoles();
    };
    if (!WarpRoles::IsControlWarp()) return for_each_row(scan);
    if (shard.rows == 0) return void(Exchange<ControlWarp>(peers).AwaitHandshake());

    auto settings_of = [&](int index) {
      if constexpr (kArgmax) return Settings{};
      return Settings::Of(filters[index], kDraws ? keys[index] : Noise{});
    };
    // The first row's are read alongside the epoch.
    Settings row = settings_of(parts.begin + first);
    Exchange<ControlWarp> exchange(peers);
    const uint32_t own = part * peers.size + peers.rank;
    const int own_slot = own / parts.width * kLength * parts.width + own % parts.width;
    for_each_row([&](int index, auto& found) {
      if (index != parts.begin + first) row = settings_of(index);
      const size_t slots = size_t(index - parts.begin) * parts.row_slots;
      WarpRoles::kAlone ? scan(index, found) : WarpRoles::SyncRoles();
      Pool<WarpRoles>(found, row, [&](int place, const Entry& entry) {
        const Vector message = Sanitize(BitCast<Vector>(entry));
        JX_NO_UNROLL
        for (int peer = 0; peer < peers.size; peer++) {
          exchange.Send(peer, slots + own_slot + place * parts.width, message);
        }
      });
      if (part != parts.each - 1) return;
      const int token = Choose(exchange, slots, parts, row, memory);
      if (ControlWarp::Lane() == 0) tokens[index] = token;
    });
    exchange.AwaitHandshake();
  }

 private:
  struct Settings {
    float temperature;  // NaN if any setting is bad.
    float inverse;
    uint32_t checksum;

    static JX_DEVICE Settings Of(RowFilters row, const Noise& noise) {
      if (!kDraws) row.temperature = 0;
      return {row.valid() ? row.temperature : NaN(), 1 / UsableTemperature(row.temperature),
              Min(row.Checksum(noise), kSentinel - 1)};
    }
  };

  static JX_DEVICE Candidate Unscored(Key key) { return {ValueOf(key), 0, IdOf(key)}; }

  // The key of what was found. With draws its id means something only in a greedy row.
  static JX_DEVICE Key TopOf(const Entry& first, const Entry& last) {
    return KeyOf(kDraws ? BitCast<float>(last.word) : first.candidate.logit, first.candidate.id);
  }

  template <LogitsBlockLike Block>
  JX_DEVICE void Scan(const Row& row, int begin, int end, Memory& memory,
                      Entry (&found)[kMostWorkers][kLength]) const {
    Entry* own = found[WarpIndex<Block>()];
    if constexpr (kDraws) {
      const Noise noise = keys[row.index];
      const float temperature = filters.temperature[row.index];
      Key best = 0;
      TopCandidates candidates;
      if constexpr (kScored == Scored::kAll) {
        best = Max(ScoreAll<Block>(row, begin, end, noise, temperature, candidates),
                   ThresholdAt(-INFINITY));
      } else {
        JX_NO_UNROLL
        for (int from = begin; from < end; from += kStretch) {
          const int to = Min(end, from + kStretch);
          best =
              Max(best, Block::Best(BestOfTiles<Block>(row, from, to, memory.stretch.strips->of)));
          if (temperature > 0 && ValueOf(best) > -INFINITY) {
            ScoreStretch<Block>(row, from, to, noise, temperature, ValueOf(best), memory.stretch,
                                candidates);
          }
        }
      }
      candidates.ForBest<Block>([&](int place, const Candidate& candidate) {
        own[place] = {temperature > 0 ? candidate : Unscored(best),
                      BitCast<uint32_t>(ValueOf(best))};
      });
    } else {
      const Key best = WarpBest<Block>(kArgmax ? ArgmaxOfTiles<Block>(row, begin, end)
                                               : BestOfTiles<Block>(row, begin, end, nullptr));
      if (Block::Lane() == 0) own[0] = {Unscored(Max(best, ThresholdAt(-INFINITY)))};
    }
  }

  // Makes one finding of those of the workers.
  template <WarpRolesLike WarpRoles, class Send>
  static JX_DEVICE void Pool(const Entry (&found)[kMostWorkers][kLength], const Settings& row,
                             Send send) {
    using ControlWarp = typename WarpRoles::ControlWarp;
    const int workers = WarpCount<typename WarpRoles::Workers>();
    const Entry* own = found[Min(ControlWarp::Lane(), workers - 1)];
    const Key best = WarpBest<ControlWarp>(TopOf(own[0], own[kLength - 1]));
    if constexpr (kDraws) {
      TopCandidates candidates;
      JX_UNROLL
      for (int place = 0; place < kLength; place++) {
        const Candidate candidate = own[place].candidate;
        candidates.Offer(candidate, ControlWarp::Lane() < workers
                                        ? candidate.Score(ValueOf(best), row.inverse)
                                        : -INFINITY);
      }
      candidates.ForBest<ControlWarp>([&](int place, const Candidate& candidate) {
        send(place, {row.temperature > 0 ? candidate : Unscored(best),
                     place ? BitCast<uint32_t>(ValueOf(best)) : row.checksum});
      });
    } else if (ControlWarp::Lane() == 0) {
      send(0, {Unscored(best), row.checksum});
    }
  }

  template <LogitsBlockLike ControlWarp>
  static JX_DEVICE int Choose(Exchange<ControlWarp>& exchange, size_t slots, const Parts& parts,
                              const Settings& row, Memory& memory) {
    const int count = exchange.size() * parts.each;
    auto for_each_lane = [&](auto body) {
      JX_UNROLL
      for (int first = 0; first < kWidestSweep; first += ControlWarp::kLanes) {
        const int lane = first + ControlWarp::Lane();
        const int left = lane < parts.width ? count - lane : 0;
        body(lane, [&](int i) { return i / kLength * parts.width < left; });
      }
    };
    exchange.AwaitHandshake();  // The handshakes are read while the sends are on their way.
    Key best = 0;
    for_each_lane([&](int lane, auto wanted) {
      Vector received[kSweeps * kLength] = {};
      exchange.ReceiveAll(received, lane % exchange.size(), slots + lane, parts.width, wanted);
      JX_UNROLL
      for (int i = 0; i < kSweeps * kLength; i += kLength) {
        const Entry first = BitCast<Entry>(received[i]),
                    last = BitCast<Entry>(received[i + kLength - 1]);
        const Key top = first.word == row.checksum ? TopOf(first, last) : ThresholdAt(NaN());
        if (wanted(i)) best = Max(best, top);
        if constexpr (kDraws) memory.received[i][lane] = first, memory.received[i + 1][lane] = last;
      }
    });
    best = WarpBest<ControlWarp>(best);
    const float top = ValueOf(best);
    if constexpr (kArgmax) return exchange.AwaitHandshake() ? IdOf(best) : -1;
    if (!(exchange.AwaitHandshake() && row.temperature >= 0 && top > -INFINITY)) return -1;
    if constexpr (kDraws) {
      if (row.temperature == 0) return IdOf(best);
      best = 0;
      for_each_lane([&](int lane, auto wanted) {
        JX_UNROLL
        for (int i = 0; i < kSweeps * kLength; i++) {
          const Key score = memory.received[i][lane].candidate.Standing(top, row.inverse);
          if (wanted(i)) best = Max(best, score);
        }
      });
      best = WarpBest<ControlWarp>(best);
    }
    return IdOf(best);
  }
};

}  // namespace jx::logits
