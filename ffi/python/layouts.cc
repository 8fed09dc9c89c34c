// The numbers, sizes and layouts that Python shares with the kernels. Each family has a class of
// them, and ffi/core owns them all.
#include "core/all_reduce/arguments.h"
#include "core/logits/fragments.h"
#include "core/logits/nucleus_pass.h"
#include "core/logits/verify.h"
#include "core/status.h"
#include "python/bindings.h"

namespace jx {
namespace {

using namespace nb::literals;

struct AllReduce {};
struct Logits {};

void BindLogits(nb::class_<Logits> c) {
  c.attr("LONGEST_LIST") = logits::kLongestList;
  c.attr("MOST_PARTS") = logits::kMostParts;
  c.attr("FINDING_WORDS") = sizeof(logits::Finding) / sizeof(uint32_t);
  c.attr("WIDEST_NUCLEUS_PASS") = logits::kWidestNucleusPass;
  c.def_static("stats_shapes", [](int width) {
    const auto shape = logits::StatsShape::Of(width);
    nb::dict shapes;
    shapes[logits::out::summaries.name.c_str()] = nb::make_tuple(shape.tiles, shape.kSummaryWords);
    shapes[logits::out::maxima.name.c_str()] = nb::make_tuple(shape.maxima());
    shapes[logits::out::noise_bounds.name.c_str()] = nb::make_tuple(shape.noise_bounds());
    return shapes;
  });
}

}  // namespace

void BindLayouts(nb::module_& m) {
  nb::dict statuses;
  statuses["OK"] = int(kOk);
  statuses["NOT_READY"] = int(kNotReady);
  statuses["TIMEOUT"] = int(kTimeout);
  statuses["EVICTED"] = int(kEvicted);
  statuses["FULL"] = int(kFull);
  statuses["TOO_LARGE"] = int(kTooLarge);
  statuses["DUPLICATE"] = int(kDuplicate);
  statuses["BAD_INDEX"] = int(kBadIndex);
  statuses["BROKEN"] = int(kBroken);
  statuses["CANCELLED"] = int(kCancelled);
  m.attr("STATUSES") = statuses;

  nb::class_<AllReduce> sums(m, "AllReduce");
  sums.def_static("bytes_for_rows", all_reduce::SlotMap::BytesForRows);
  BindChain(m);
  BindLogits(nb::class_<Logits>(m, "Logits"));
  BindKv(m);
}

}  // namespace jx
