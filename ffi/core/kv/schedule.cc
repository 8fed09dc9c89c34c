#include "core/kv/schedule.h"

#include <algorithm>

#include "core/kv/arguments.h"
#include "core/kv/plan.h"
#include "core/kv/signature.h"

namespace jx::kv {
namespace {

using Axis = PlannedCopy::Axis;

std::vector<Route> RoutesOf(const PlannedCopy& plan, int rank) {
  std::vector<Route> own;
  for (const auto& [user, owner, bundle] : plan.routes) {
    if (user == rank) own.push_back({int32_t(owner), {int32_t(bundle[0]), int32_t(bundle[1])}});
  }
  return own;
}

// The steps left on an axis that batches run along. Neighbouring threads still share whole cache
// lines of the innermost.
int64_t StepsAlong(const PlannedCopy& plan, size_t level) {
  int64_t length = plan.axes[level].length, steps = CeilDiv(length, kBatch);
  return level ? steps : Min(length, RoundUp(steps, Max<int64_t>(8, 32 / plan.width)));
}

// Along the axis that fills them best, and the innermost of those.
void ChooseBatches(PlannedCopy& plan, CopyDescriptor& copy) {
  auto fill = [&](size_t i) { return double(plan.axes[i].length) / StepsAlong(plan, i); };
  size_t level = 0;
  for (size_t i = 1; i < plan.axes.size(); i++) {
    if (fill(i) > fill(level)) level = i;
  }
  Axis& axis = plan.axes[level];
  int64_t steps = StepsAlong(plan, level);
  copy.batch = {int32_t(level),
                int32_t(axis.length / steps),
                uint32_t(axis.length % steps),
                {steps * axis.stride[kSource], steps * axis.stride[kTarget]}};
  axis.length = steps;
}

// All that does not depend on which leaves and routes a launch takes.
CopyDescriptor Nest(PlannedCopy plan, int64_t long_run) {
  CopyDescriptor copy{};
  Axis& line = plan.axes.at(0);
  if (const Axis& tile = plan.tile; tile.length) {
    copy.width = plan.width;
    copy.element = plan.width / tile.length;
    copy.batch = {0, int32_t(tile.length), 0, {tile.stride[kSource], tile.stride[kTarget]}};
  } else if (line.stride == Pair{plan.width, plan.width} && line.length * plan.width >= long_run) {
    copy.width = copy.element = line.length * plan.width;
    line.length = copy.batch.accesses = 1;
  } else {
    copy.width = copy.element = plan.width;
    ChooseBatches(plan, copy);
  }
  int64_t steps = 1;
  for (const Axis& axis : plan.axes) steps *= axis.length;
  if (plan.axes.size() > kMaxLoops || steps > INT32_MAX / kMaxRoutes) {
    throw std::invalid_argument("a page of one leaf is too large: use smaller pages");
  }
  copy.steps = steps;
  for (const Axis& axis : plan.axes) {
    copy.loops[copy.depth++] = {Divisor::Of(axis.length), {axis.stride[0], axis.stride[1]}};
  }
  std::ranges::copy(plan.route_stride, copy.over_routes.stride);
  std::ranges::copy(plan.leaf_stride, copy.leaf_stride);
  std::ranges::copy(plan.page_stride, copy.page_stride);
  std::ranges::copy(plan.subpage_stride, copy.subpage_stride);
  return copy;
}

}  // namespace

std::vector<CopyDescriptor> Schedule(const Call& call, const Caller& caller, const Work* work,
                                     std::optional<End> in_buffer, int64_t long_run) {
  // A cache that is written is in place.
  const std::span<const Buffer> cache = call.List(in::cache);
  std::vector<CopyDescriptor> copies;
  for (const PlannedCopy& plan : Decode(call[setting::copies])) {
    if (std::ranges::any_of(plan.leaves, [&](size_t leaf) { return leaf >= cache.size(); })) {
      throw std::invalid_argument("the operand cache has too few arrays");
    }
    const std::vector<Route> own = RoutesOf(plan, caller.peers.rank);
    const CopyDescriptor nest = Nest(plan, long_run);
    for (size_t route = 0; route < own.size(); route += kMaxRoutes) {
      const size_t routes = Min<size_t>(kMaxRoutes, own.size() - route);
      const size_t most = Min<size_t>(kMaxLeaves, INT32_MAX / (nest.steps * routes));
      for (size_t leaf = 0; leaf < plan.leaves.size(); leaf += most) {
        const size_t leaves = Min(most, plan.leaves.size() - leaf);
        CopyDescriptor& copy = copies.emplace_back(nest);
        copy.work = work;
        copy.steps *= routes * leaves;
        copy.over_routes.length = Divisor::Of(routes);
        std::copy_n(&own[route], routes, copy.routes);
        const int64_t start = plan.start[in_buffer == kSource ? kTarget : kSource];
        for (size_t i = 0; i < leaves; i++) {
          copy.leaves[i] = cache[plan.leaves[leaf + i]].data + start;
        }
        if (!in_buffer) continue;
        copy.in_buffer[*in_buffer] = true;
        copy.owners = call[setting::owners];
        FindBuffers(call, caller, plan.offset + leaf * plan.leaf_stride[*in_buffer], copy.buffers);
      }
    }
  }
  return copies;
}

}  // namespace jx::kv
