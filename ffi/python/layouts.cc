// The numbers, sizes and layouts that Python shares with the kernels. Each family has a class of
// them, and ffi/core owns them all.
#include <nanobind/stl/pair.h>

#include <algorithm>
#include <atomic>

#include "core/all_reduce/arguments.h"
#include "core/kv/arguments.h"
#include "core/kv/move.h"
#include "core/kv/plan.h"
#include "core/logits/fragments.h"
#include "core/logits/nucleus_pass.h"
#include "core/logits/verify.h"
#include "cpu/kv/host_party.h"
#include "python/bindings.h"

namespace jx {
namespace {

using namespace nb::literals;

struct AllReduce {};
struct Logits {};
struct Kv {};

void BindLogits(nb::class_<Logits> c) {
  c.attr("LONGEST_LIST") = logits::kLongestList;
  c.attr("MOST_PARTS") = logits::kMostParts;
  c.attr("FINDING_WORDS") = sizeof(logits::Finding) / sizeof(uint32_t);
  c.attr("WIDEST_NUCLEUS_PASS") = logits::kWidestNucleusPass;
  c.def_static("digest_shapes", [](int width) {
    const auto shape = logits::DigestShape::Of(width);
    nb::dict shapes;
    shapes[logits::out::summaries.name.c_str()] = nb::make_tuple(shape.tiles, shape.kSummaryWords);
    shapes[logits::out::maxima.name.c_str()] = nb::make_tuple(shape.maxima());
    shapes[logits::out::ceilings.name.c_str()] = nb::make_tuple(shape.ceilings());
    return shapes;
  });
}

void BindBoard(nb::module_& m, nb::class_<Kv>& c) {
  using kv::Board, kv::Counts, kv::Presence;
  nb::enum_<Presence>(m, "Presence")
      .value("HERE", kv::kHere)
      .value("CLOSED", kv::kClosed)
      .value("LOST", kv::kLost);

  nb::class_<Counts>(m, "Counts")
      .def_ro("requests", &Counts::requests)
      .def_prop_ro("device_pages", [](Counts& counts) { return counts.used[kv::kDevice]; })
      .def_prop_ro("host_pages", [](Counts& counts) { return counts.used[kv::kHost]; })
      .def_ro("pages_sent", &Counts::pages_sent)
      .def_ro("parts_received", &Counts::parts_received)
      .def_ro("overflows", &Counts::overflows)
      .def_ro("evictions", &Counts::evictions)
      .def_ro("refusals", &Counts::refusals);

  static_assert(sizeof(Board) <= Device::kPageBytes);
  c.attr("BOARD_BYTES") = Device::kPageBytes;
  auto mark = [](Device& device, Segment& board, int side, Presence presence) {
    Write(device, board, Board::OffsetOfPresence(side), &presence, sizeof presence);
  };
  auto presence = [](Device& device, Segment& board, int side) {
    Presence presence;
    Read(device, board, Board::OffsetOfPresence(side), &presence, sizeof presence);
    return presence;
  };
  auto counts = [](Device& device, Segment& board, size_t replicas) {
    std::vector<Counts> lanes(replicas);
    Read(device, board, offsetof(Board, counts), lanes.data(), replicas * sizeof(Counts));
    return lanes;
  };
  // How many of the side's replicas have finished. Of two callers at once, one counts the other.
  auto finish = [](Device& device, Segment& board, int side, int replica) {
    uint8_t finished[kv::kMaxReplicas] = {1};
    const size_t offset = offsetof(Board, finished) + side * sizeof finished;
    Write(device, board, offset + replica, finished, 1);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    Read(device, board, offset, finished, sizeof finished);
    return std::ranges::count(finished, 1);
  };
  c.def_static("finish", finish, Unlocked());
  c.def_static("mark", mark, Unlocked());
  c.def_static("presence", presence, Unlocked());
  c.def_static("counts", counts, Unlocked());
}

void BindHostParty(nb::module_& m) {
  using cpu::HostParty;
  using Shared = std::shared_ptr<Segment>;
  nb::class_<HostParty>(m, "HostParty")
      .def(nb::init<Shared, Shared, int, int, int, double>(), "directory"_a, "board"_a, "lane"_a,
           "capacity"_a, "sources"_a, "timeout"_a)
      .def_prop_ro("sends", &HostParty::sends)
      .def("survey", &HostParty::Survey, Unlocked())
      .def("positions", &HostParty::Positions, Unlocked())
      .def("claim", &HostParty::Claim, Unlocked())
      .def("reserve", &HostParty::Reserve, Unlocked())
      .def("publish", &HostParty::Publish, Unlocked())
      .def("set_evicted", &HostParty::SetEvicted, Unlocked())
      .def("free", &HostParty::Free, Unlocked())
      .def("drop", &HostParty::Drop, Unlocked())
      .def("cancel", &HostParty::Cancel, Unlocked());
}

void BindMoves(nb::class_<Kv>& c) {
  using kv::Pair;
  using Axis = std::tuple<int64_t, Pair>;
  using Route = std::tuple<int64_t, int64_t, Pair>;
  c.attr("MAX_LOOPS") = kv::kMaxLoops;
  c.attr("MAX_WIDTH") = sizeof(Vector);
  c.attr("MAX_BATCH") = kv::kBatch;
  auto encode = [](int64_t width, int64_t offset, Pair bundle, Pair leaf, Pair page, Pair part,
                   Pair start, std::vector<Axis> loops, Axis tile, std::vector<int64_t> leaves,
                   std::vector<Route> routes) {
    kv::PlannedMove move{width, offset, bundle, leaf, page, part, start};
    for (const auto& [length, stride] : loops) move.axes.push_back({length, stride});
    move.tile = {std::get<0>(tile), std::get<1>(tile)};
    move.leaves = leaves;
    for (const auto& [rank, holder, bundles] : routes)
      move.routes.push_back({rank, holder, bundles});
    return kv::Encode(move);
  };
  c.def_static("encode_move", encode, nb::kw_only(), "width"_a, "offset"_a, "bundle"_a, "leaf"_a,
               "page"_a, "part"_a, "start"_a, "loops"_a, "tile"_a, "leaves"_a, "routes"_a);
}

void BindKv(nb::module_& m, nb::class_<Kv> c) {
  c.attr("SOURCE") = int(kv::kSource);
  c.attr("TARGET") = int(kv::kTarget);
  c.def_static("directory_bytes", kv::Directory::Bytes);
  c.attr("MAX_CAPACITY") = 1 << kv::kSlotBits;
  c.attr("MAX_REPLICAS") = kv::kMaxReplicas;
  c.attr("MAX_HOLDERS") = kv::kMaxHolders;
  c.attr("MAX_ENTRIES") = kv::kMaxEntries;
  c.attr("WINDOW") = kv::kWindow;
  c.attr("NOTE_WORDS") = sizeof(kv::Note) / sizeof(int32_t);
  c.def_static("inbox_bytes", kv::Inbox::Bytes);
  c.def_static("work_shape", [](size_t pieces) {
    return nb::make_tuple(kv::Work::Bytes(pieces) / sizeof(kv::Piece),
                          sizeof(kv::Piece) / sizeof(int32_t));
  });
  c.def_static("set_size", kv::PageSet::SizeFor);
  BindBoard(m, c);
  BindHostParty(m);
  BindMoves(c);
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
  sums.attr("MOST_PRODUCT_ROWS") = all_reduce::kMostProductRows;
  sums.attr("MOST_PRODUCT_COLUMNS") = all_reduce::kMostProductColumns;
  BindLogits(nb::class_<Logits>(m, "Logits"));
  BindKv(m, nb::class_<Kv>(m, "Kv"));
}

}  // namespace jx
