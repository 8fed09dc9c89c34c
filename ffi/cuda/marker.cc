#include "cuda/marker.h"

#include "core/marker.h"
#include "core/rendezvous.h"
#include "cuda/count_run.h"
#include "cuda/device.h"

namespace jx::cuda {
namespace {

using namespace std::chrono_literals;

struct Marker : MarkerOf<Marker> {
  using MarkerOf::MarkerOf;
};

// The thread of a device can be held up in loading an earlier program.
constexpr auto kResetPatience = 1h;

// What follows on each device's stream comes after all that is on every device's stream now.
void JoinStreams(Occasion occasion, int devices, CUstream stream) {
  CUevent event;
  JX_DRIVER(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
  const std::shared_ptr<CUevent_st> own(event, JX_DRIVER_FUNCTION(cuEventDestroy));
  JX_DRIVER(cuEventRecord, event, stream);
  const auto events = Rendezvous(occasion, devices, kResetPatience, own);
  if (events.empty()) throw std::runtime_error("a device of this process never began the reset");
  for (const auto& each : events) {
    JX_DRIVER(cuStreamWaitEvent, stream, static_cast<CUevent>(each.get()), 0);
  }
}

void ChangeGroup(const Marker& marker, Occasion occasion, int ordinal, CUstream stream) {
  const std::shared_ptr<Member> member = Member::Find(marker.key, ordinal);
  if (!member) return;
  if (marker.step == Marker::kClose) member->Close(stream);
  if (marker.step == Marker::kReset) {
    Current current(static_cast<Device&>(member->device()).context());
    // No buffer is cleared while a peer may write to it, nor written before it is clear.
    JoinStreams(occasion, marker.devices(), stream);
    member->Reset(stream);
    JoinStreams(occasion, marker.devices(), stream);
  }
}

// It waits for all that is on the stream, so only a program's first run does it.
uint32_t ReadWord(const ffi::AnyBuffer& buffer, int ordinal, CUstream stream) {
  Current current(DeviceAt<Device>(ordinal).context());
  uint32_t word;
  JX_DRIVER(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(&word),
            reinterpret_cast<CUdeviceptr>(buffer.untyped_data()), sizeof word, stream);
  JX_DRIVER(cuStreamSynchronize, stream);
  return word;
}

ffi::Error Execute(CUstream stream, int32_t ordinal, ffi::RunId run, Marker* marker,
                   ffi::RemainingArgs args, ffi::RemainingRets, ffi::Dictionary) {
  return Guard({}, [&] {
    const Occasion occasion{run.run_id, marker};
    if (marker->step < Marker::kStart) return ChangeGroup(*marker, occasion, ordinal, stream);
    if (marker->step == Marker::kCount) return CountRun(marker->key, ordinal, stream);
    // First, while the devices arrive one by one and so do not contend for its lock.
    marker->Admit(run.run_id, ordinal);
    // Building a CUDA graph can wait for a kernel on another device, which may be waiting for that
    // very graph. So no device launches until all have built theirs, which XLA does before this.
    if (marker->devices() > 1) Rendezvous(occasion, marker->devices(), kStartPatience, nullptr);
    marker->CheckPlacement(run.run_id, ordinal,
                           [&] { return ReadWord(*args.get<ffi::AnyBuffer>(0), ordinal, stream); });
  });
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, Marker::Instantiate, ffi::Ffi::BindInstantiate().Attrs());
XLA_FFI_DEFINE_HANDLER(kExecute, Execute,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<CUstream>>()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Ctx<ffi::RunId>()
                           .Ctx<ffi::State<Marker>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs());

}  // namespace

Handlers MarkerHandlers() { return Handlers::Of<Marker>(kInstantiate, kExecute); }

}  // namespace jx::cuda
