// The module, with what set-up needs: memory, members of groups, and back ends.
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include <bit>
#include <thread>

#include "core/build.h"
#include "core/marker.h"
#include "core/site.h"
#include "cuda/machine.h"
#include "python/bindings.h"

namespace jx {
namespace {

std::byte* Within(const Segment& segment, size_t offset, size_t nbytes) {
  if (offset > segment.nbytes() || nbytes > segment.nbytes() - offset) {
    throw std::out_of_range("the range ends past the segment");
  }
  return segment.address() + offset;
}

void Copy(Device& device, const Segment& segment, void* to, const void* from, size_t nbytes) {
  segment.on_host() ? void(memcpy(to, from, nbytes)) : device.Copy(to, from, nbytes);
}

// In Python a handle is an int or bytes.
nb::object ToPython(const Handle& handle) {
  if (auto* fabric = std::get_if<FabricHandle>(&handle)) {
    return nb::bytes(fabric->data(), fabric->size());
  }
  return nb::int_(std::get<int>(handle));
}

Handle FromPython(nb::handle handle) {
  nb::bytes bytes;
  if (!nb::try_cast(handle, bytes)) return nb::cast<int>(handle);
  FabricHandle fabric;
  if (bytes.size() != fabric.size()) throw std::invalid_argument("that is no fabric handle");
  memcpy(fabric.data(), bytes.data(), fabric.size());
  return fabric;
}

void BindMemory(nb::module_& m) {
  nb::exception<OutOfMemory>(m, "OutOfMemory", PyExc_RuntimeError);
  nb::enum_<Sharing>(m, "Sharing")
      .value("NONE", Sharing::kNone)
      .value("DESCRIPTOR", Sharing::kDescriptor)
      .value("FABRIC", Sharing::kFabric);

  nb::class_<Segment>(m, "Segment")
      .def_prop_ro("address", [](Segment& s) { return reinterpret_cast<uintptr_t>(s.address()); })
      .def_prop_ro("nbytes", &Segment::nbytes)
      .def("export", [](Segment& s) { return ToPython(s.Export()); });

  nb::class_<Device>(m, "Device")
      .def_prop_ro("sm_count", &Device::sm_count)
      .def("allocate", &Device::Allocate, Unlocked())
      .def("allocate_host",
           [](Device& device, size_t nbytes, Sharing sharing) {
             nb::gil_scoped_release unlocked;
             const bool page = sharing == Sharing::kNone && nbytes <= Device::kPageBytes;
             return page ? device.TakePage() : device.AllocateHost(nbytes, sharing);
           })
      .def("map",
           [](Device& device, size_t nbytes, nb::handle given, bool host) {
             const Handle handle = FromPython(given);
             nb::gil_scoped_release unlocked;
             return host ? device.ImportHost(nbytes, handle) : device.Import(nbytes, handle);
           })
      .def("can_reach", &Device::CanReach)
      .def("gain_access", &Device::GainAccess, Unlocked())
      .def("load_kernels", &Device::LoadKernels, Unlocked())
      .def(
          "fill",
          [](Device& device, Segment& segment, size_t offset, size_t nbytes, uint8_t byte) {
            device.Fill(Within(segment, offset, nbytes), byte, nbytes);
          },
          Unlocked())
      .def(
          "copy",
          [](Device& device, Segment& to, Segment& from, size_t offset, size_t nbytes) {
            device.Copy(Within(to, offset, nbytes), Within(from, offset, nbytes), nbytes);
          },
          Unlocked())
      .def("write",
           [](Device& device, Segment& segment, size_t offset, const nb::bytes& data) {
             const char* from = data.c_str();
             size_t nbytes = data.size();
             nb::gil_scoped_release unlocked;
             Write(device, segment, offset, from, nbytes);
           })
      .def("read", [](Device& device, Segment& segment, size_t offset, size_t nbytes) {
        const std::byte* from = Within(segment, offset, nbytes);
        std::string data(nbytes, 0);
        {
          nb::gil_scoped_release unlocked;
          Copy(device, segment, data.data(), from, nbytes);
        }
        return nb::bytes(data.data(), nbytes);
      });
}

void BindMembers(nb::module_& m) {
  nb::class_<Failure>(m, "Failure")
      .def_prop_ro("mismatch", [](Failure& f) { return f.cause == Cause::kMismatch; })
      .def_prop_ro("lost", [](Failure& f) { return f.cause == Cause::kLost; })
      .def_ro("rank", &Failure::rank)
      .def_ro("peer", &Failure::peer)
      .def_ro("call", &Failure::call)
      .def_ro("peer_call", &Failure::peer_call);

  nb::class_<Member>(m, "Member")
      .def("drain", &Member::Drain, Unlocked())
      .def(
          "reset", [](Member& member) { member.Reset(); }, Unlocked())
      .def("release", &Member::Release, Unlocked())
      .def("awaited_epoch", &Member::AwaitedEpoch, Unlocked())
      .def("announce", &Member::Announce, Unlocked())
      .def("stop", &Member::Stop)
      .def_prop_ro("waited_at", &Member::waited_at)
      .def("failure", &Member::failure);

  m.def("first_failure", Member::FirstFailure);
  m.def("set_marker_hooks", [](int process, decltype(MarkerHooks::explain) explain,
                               decltype(MarkerHooks::check_placement) check_placement) {
    MarkerHooks::Get() = {process, explain, check_placement};
  });
  m.def("retire_marker_hooks", MarkerHooks::Retire, Unlocked());
  m.def("has_sites", SiteCount::Any);
  m.def("hide_if_unused", Member::HideIfUnused);
  m.def("thread_hash", [](pthread_t thread) {
    return int64_t(std::hash<std::thread::id>()(std::bit_cast<std::thread::id>(thread)));
  });
  m.def("has_set_aside", HasSetAside);
  m.def("free_set_aside", FreeSetAside, Unlocked());

  m.attr("BUILD") = +kBuild;
  m.attr("SITE_BITS") = kSiteBits;
  m.attr("MAX_RANKS") = kMaxRanks;
  m.attr("GRANULARITY") = Device::kGranularity;
  m.def("region_bytes", [](size_t nbytes) {
    Layout layout = Layout::Of(nbytes);
    return nb::make_tuple(layout.lamport_bytes, layout.bulk_bytes);
  });
}

void BindBackends(nb::module_& m) {
  auto capsule = [](auto* pointer) { return nb::capsule(reinterpret_cast<const void*>(pointer)); };
  nb::class_<Handlers>(m, "Handlers")
      .def_prop_ro("instantiate", [=](Handlers& h) { return capsule(h.instantiate); })
      .def_prop_ro("execute", [=](Handlers& h) { return capsule(h.execute); })
      .def_prop_ro("state_id", [=](Handlers& h) { return capsule(h.state_id); })
      .def_prop_ro("state_info", [=](Handlers& h) { return capsule(h.state_info); });

  nb::class_<Backend>(m, "Backend")
      .def_ro("call", &Backend::call)
      .def_ro("marker", &Backend::marker)
      .def_prop_ro("ops", [](Backend& b) { return b.ops(); })
      .def(
          "device", [](Backend& b, int ordinal) -> Device& { return b.device(ordinal); },
          nb::rv_policy::reference)
      .def(
          "join",
          [](Backend& b, Device& device, int64_t key, int rank, std::vector<int> ordinals,
             Segments buffers, Segments attachments, double timeout, int sm_count) {
            return b.join(device, {key, rank, ordinals, buffers, attachments, timeout, sm_count});
          },
          Unlocked());

  nb::dict backends;
  backends["cpu"] = cpu::backend();
#ifdef JAX_EXT_CUDA
  backends["cuda"] = cuda::backend();
  using cuda::Machine;
  nb::class_<Machine>(m, "Machine")
      .def_static("compiler_version", Machine::CompilerVersion)
      .def_static("architectures", Machine::Architectures)
      .def_static("driver_version", Machine::DriverVersion)
      .def_static("uuids", Machine::Uuids, Unlocked())
      .def_static("capability", Machine::Capability, Unlocked())
      .def_static("free_bytes", Machine::FreeBytes, Unlocked())
      .def_static("make_current", Machine::MakeCurrent, Unlocked())
      .def_static("orders_rdma_writes", Machine::OrdersRdmaWrites, Unlocked())
      .def_static("can_flush_rdma_writes", Machine::CanFlushRdmaWrites, Unlocked())
      .def_static("flush_rdma_writes", Machine::FlushRdmaWrites, Unlocked())
      .def_static("has_peer_access", Machine::HasPeerAccess, Unlocked())
      .def_static("has_native_atomics", Machine::HasNativeAtomics, Unlocked());
  m.attr("machine") = Machine();
#endif
  m.attr("backends") = backends;
}

}  // namespace

void Read(Device& device, const Segment& segment, size_t offset, void* to, size_t nbytes) {
  Copy(device, segment, to, Within(segment, offset, nbytes), nbytes);
}

void Write(Device& device, const Segment& segment, size_t offset, const void* from, size_t nbytes) {
  Copy(device, segment, Within(segment, offset, nbytes), from, nbytes);
}

}  // namespace jx

NB_MODULE(_native, m) {
  // JAX's caches keep workspaces, and so our objects, until the very end.
  nb::set_leak_warnings(false);
  jx::BindMemory(m);
  jx::BindMembers(m);
  jx::BindBackends(m);
  jx::BindSignatures(m);
  jx::BindLayouts(m);
}
