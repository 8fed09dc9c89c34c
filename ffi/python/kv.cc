// What Python shares with the KV kernels, and a host's access to a link's memory.
#include <ifaddrs.h>
#include <netdb.h>

#include <algorithm>
#include <atomic>
#include <system_error>

#include "core/kv/arguments.h"
#include "core/kv/copy_descriptor.h"
#include "core/kv/plan.h"
#include "cpu/kv/host_client.h"
#include "python/bindings.h"

namespace jx {
namespace {

using namespace nb::literals;

struct Kv {};

void BindStatusPage(nb::module_& m, nb::class_<Kv>& c) {
  using kv::StatusPage, kv::Counts, kv::Presence;
  nb::enum_<Presence>(m, "Presence")
      .value("HERE", kv::kHere)
      .value("CLOSED", kv::kClosed)
      .value("LOST", kv::kLost);

  nb::class_<Counts>(m, "Counts")
      .def_ro("requests", &Counts::requests)
      .def_prop_ro("device_pages", [](Counts& counts) { return counts.used[kv::kDevice]; })
      .def_prop_ro("host_pages", [](Counts& counts) { return counts.used[kv::kHost]; })
      .def_ro("pages_sent", &Counts::pages_sent)
      .def_ro("subpages_received", &Counts::subpages_received)
      .def_ro("overflows", &Counts::overflows)
      .def_ro("evictions", &Counts::evictions)
      .def_ro("refusals", &Counts::refusals);

  c.def_static("status_page_bytes", kv::Arrivals::OffsetOf);
  auto mark = [](Device& device, Segment& status_page, int side, Presence presence) {
    Write(device, status_page, StatusPage::OffsetOfPresence(side), &presence, sizeof presence);
  };
  auto presence = [](Device& device, Segment& status_page, int side) {
    Presence presence;
    Read(device, status_page, StatusPage::OffsetOfPresence(side), &presence, sizeof presence);
    return presence;
  };
  auto counts = [](Device& device, Segment& status_page, size_t replicas) {
    std::vector<Counts> queues(replicas);
    Read(device, status_page, offsetof(StatusPage, counts), queues.data(),
         replicas * sizeof(Counts));
    return queues;
  };
  // The side's replicas that have closed.
  auto finished = [](Device& device, Segment& status_page, int side) {
    uint8_t marks[kv::kMaxReplicas];
    Read(device, status_page, offsetof(StatusPage, finished) + side * sizeof marks, marks,
         sizeof marks);
    std::vector<int> replicas;
    for (int replica = 0; replica < kv::kMaxReplicas; replica++) {
      if (marks[replica]) replicas.push_back(replica);
    }
    return replicas;
  };
  // Of two callers at once, one then finds the other among those that have finished.
  auto finish = [](Device& device, Segment& status_page, int side, int replica) {
    const uint8_t mark = 1;
    Write(device, status_page, offsetof(StatusPage, finished) + side * kv::kMaxReplicas + replica,
          &mark, 1);
    std::atomic_thread_fence(std::memory_order_seq_cst);
  };
  auto reopen = [](Device& device, Segment& status_page) {
    const std::byte zeros[sizeof StatusPage::finished]{};
    Write(device, status_page, offsetof(StatusPage, finished), zeros, sizeof StatusPage::finished);
    Write(device, status_page, offsetof(StatusPage, presence), zeros, sizeof StatusPage::presence);
  };
  // For a status page in host memory. Each counts by source replica.
  using RoundTrips = std::array<uint32_t, kv::kMaxReplicas>;
  auto round_trips_wanted = [](Segment& segment) {
    StatusPage& status_page = *reinterpret_cast<StatusPage*>(segment.address());
    RoundTrips asked;
    for (size_t i = 0; i < asked.size(); i++)
      asked[i] = std::atomic_ref(status_page.round_trips_asked[i]);
    return std::ranges::equal(asked, status_page.round_trips_made) ? std::nullopt
                                                                   : std::optional(asked);
  };
  auto end_round_trips = [](Segment& segment, const RoundTrips& asked) {
    StatusPage& status_page = *reinterpret_cast<StatusPage*>(segment.address());
    for (size_t i = 0; i < asked.size(); i++)
      std::atomic_ref(status_page.round_trips_made[i]) = asked[i];
  };
  c.def_static("round_trips_wanted", round_trips_wanted);
  c.def_static("end_round_trips", end_round_trips);
  c.def_static("reopen", reopen, Unlocked());
  c.def_static("finish", finish, Unlocked());
  c.def_static("finished", finished, Unlocked());
  c.def_static("mark", mark, Unlocked());
  c.def_static("presence", presence, Unlocked());
  c.def_static("counts", counts, Unlocked());
}

void BindHostClient(nb::module_& m) {
  using cpu::HostQueue, cpu::HostClient;
  using Shared = std::shared_ptr<Segment>;
  auto pending = [](const HostQueue& queue) {
    std::optional<nb::gil_scoped_release> unlocked;
    if (!queue.status_page->on_host()) unlocked.emplace();
    const std::vector<int32_t> words = queue.Pending().words;
    unlocked.reset();
    return nb::bytearray(words.data(), words.size() * sizeof(int32_t));
  };
  nb::class_<HostQueue>(m, "HostQueue")
      .def(nb::init<Device&, Shared, Shared, int, std::array<int32_t, 2>, int, int, double>(),
           "device"_a, "directory"_a, "status_page"_a, "queue"_a, "capacity"_a, "metadata_size"_a,
           "sources"_a, "timeout"_a)
      .def_ro("directory", &HostQueue::directory)
      .def_ro("metadata_size", &HostQueue::metadata_size)
      .def("pending", pending)
      .def("slots_scanned", &HostQueue::SlotsScanned, Unlocked())
      .def("repair", &HostQueue::Repair, "keeps"_a, "target_is_live"_a, Unlocked());

  nb::class_<HostClient>(m, "HostClient")
      .def(nb::init<HostQueue, int>())
      .def_prop_ro("changes", &HostClient::changes)
      .def("survey", &HostClient::Survey, Unlocked())
      .def("is_ready", &HostClient::IsReady, Unlocked())
      .def("reserve", &HostClient::Reserve, Unlocked())
      .def("publish", &HostClient::Publish, Unlocked())
      .def("unlist", &HostClient::Unlist, Unlocked())
      .def("free", &HostClient::Free, Unlocked())
      .def("set_evicted", &HostClient::SetEvicted, Unlocked())
      .def("forget", &HostClient::Forget, Unlocked());
}

// The name and the numeric address of every address of this host, which Python cannot list.
std::vector<std::tuple<std::string, std::string>> InterfaceAddresses() {
  ifaddrs* list;
  if (getifaddrs(&list)) throw std::system_error(errno, std::generic_category(), "getifaddrs");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  std::vector<std::tuple<std::string, std::string>> found;
  for (const ifaddrs* each = list; each; each = each->ifa_next) {
    const int family = each->ifa_addr ? each->ifa_addr->sa_family : AF_UNSPEC;
    if (family != AF_INET && family != AF_INET6) continue;
    const socklen_t length = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    char host[NI_MAXHOST];
    if (getnameinfo(each->ifa_addr, length, host, sizeof host, nullptr, 0, NI_NUMERICHOST))
      continue;
    found.emplace_back(each->ifa_name, host);
  }
  return found;
}

void BindCopies(nb::class_<Kv>& c) {
  using kv::Pair;
  using Axis = std::tuple<int64_t, Pair>;
  using Route = std::tuple<int64_t, int64_t, Pair>;
  c.attr("MAX_LOOPS") = kv::kMaxLoops;
  c.attr("MAX_WIDTH") = sizeof(Vector);
  c.attr("MAX_BATCH") = kv::kBatch;
  auto encode = [](int64_t width, int64_t offset, Pair bundle, Pair leaf, Pair page, Pair subpage,
                   Pair start, std::vector<Axis> loops, Axis tile, std::vector<int64_t> leaves,
                   std::vector<Route> routes) {
    kv::PlannedCopy copy{width, offset, bundle, leaf, page, subpage, start};
    for (const auto& [length, stride] : loops) copy.axes.push_back({length, stride});
    copy.tile = {std::get<0>(tile), std::get<1>(tile)};
    copy.leaves = leaves;
    for (const auto& [rank, owner, bundles] : routes) copy.routes.push_back({rank, owner, bundles});
    return kv::Encode(copy);
  };
  c.def_static("encode_copy", encode, nb::kw_only(), "width"_a, "offset"_a, "bundle"_a, "leaf"_a,
               "page"_a, "subpage"_a, "start"_a, "loops"_a, "tile"_a, "leaves"_a, "routes"_a);
}

}  // namespace

void BindKv(nb::module_& m) {
  nb::class_<Kv> c(m, "Kv");
  c.attr("SOURCE") = int(kv::kSource);
  c.attr("TARGET") = int(kv::kTarget);
  c.def_static("directory_bytes", kv::Directory::Bytes);
  c.attr("MAX_CAPACITY") = 1 << kv::kSlotBits;
  c.attr("MAX_REPLICAS") = kv::kMaxReplicas;
  c.attr("MAX_OWNERS") = kv::kMaxOwners;
  c.attr("MAX_ENTRIES") = kv::kMaxEntries;
  c.attr("MAX_METADATA") = kv::kMaxMetadata;
  c.def_static("add_gate", kv::AddGate, Unlocked());
  c.def_static("gates_of", kv::GatesOf, Unlocked());
  c.attr("NOTE_WORDS") = sizeof(kv::Note) / sizeof(int32_t);
  c.def_static("inbox_bytes", kv::Inbox::Bytes);
  c.def_static("work_shape", [](size_t pieces) {
    return nb::make_tuple(kv::Work::Bytes(pieces) / sizeof(kv::Piece),
                          sizeof(kv::Piece) / sizeof(int32_t));
  });
  c.def_static("set_size", kv::PageSet::SizeFor);
  c.def_static("interface_addresses", InterfaceAddresses);
  BindStatusPage(m, c);
  BindHostClient(m);
  BindCopies(c);
}

}  // namespace jx
