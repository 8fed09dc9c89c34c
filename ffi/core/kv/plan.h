// A copy as jax_ext/_kv/copy_descriptors.py plans it, and its form in a call's "copies" setting.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace jx::kv {

using Pair = std::array<int64_t, 2>;  // By `End`.

struct PlannedCopy {
  struct Axis {
    int64_t length;
    Pair stride;
  };
  struct Route {
    int64_t rank, owner;
    Pair bundle;
  };

  int64_t width, offset;
  Pair route_stride, leaf_stride, page_stride, subpage_stride;
  Pair start;  // Of the range that is covered, in each of the cache's leaves.
  std::vector<Axis> axes;
  Axis tile;
  std::vector<int64_t> leaves;
  std::vector<Route> routes;  // Of all ranks.
};

// A setting is the words of several copies, one after another.
std::vector<int64_t> Encode(PlannedCopy copy);
std::vector<PlannedCopy> Decode(const std::vector<int64_t>& words);

}  // namespace jx::kv
