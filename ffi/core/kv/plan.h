// A copy as jax_ext/_kv/moves.py plans it, and its form in a call's "moves" setting.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace jx::kv {

using Pair = std::array<int64_t, 2>;  // By `End`.

struct PlannedMove {
  struct Axis {
    int64_t length;
    Pair stride;
  };
  struct Route {
    int64_t rank, holder;
    Pair bundle;
  };

  int64_t width, offset;
  Pair route_stride, leaf_stride, page_stride, part_stride;
  Pair start;  // Of the range that is covered, in each of the cache's leaves.
  std::vector<Axis> axes;
  Axis tile;
  std::vector<int64_t> leaves;
  std::vector<Route> routes;  // Of all ranks.
};

// A setting is the words of several moves, one after another.
std::vector<int64_t> Encode(PlannedMove move);
std::vector<PlannedMove> Decode(const std::vector<int64_t>& words);

}  // namespace jx::kv
