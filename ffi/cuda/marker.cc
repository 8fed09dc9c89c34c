// A marker is never part of a graph, so its handler runs each time. It waits for no kernel.
#include "cuda/marker.h"

#include "core/site.h"
#include "cuda/device.h"
#include "cuda/rendezvous.h"

namespace jx::cuda {
namespace {

using namespace std::chrono_literals;

// A device that never comes has failed in XLA, which ends the process if the others do not return
// within 10 s. They go on, since their kernels have deadlines.
constexpr auto kGraphPatience = 5s;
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

ffi::Error Execute(CUstream stream, int32_t ordinal, ffi::RunId run, std::string_view step,
                   int64_t key, int64_t devices, ffi::RemainingArgs, ffi::RemainingRets) {
  return Guard(step, [&] {
    if (step == "meet") Rendezvous({run.run_id, 0}, devices, kGraphPatience, nullptr);
    const std::shared_ptr<Member> member = Member::Find(key, ordinal);
    if (!member) return;
    if (step == "close") member->Close(stream);
    if (step == "reset") {
      Current current(static_cast<Device&>(member->device()).context());
      // No buffer is cleared while a peer may write to it, nor written before it is clear.
      JoinStreams({run.run_id, 1}, devices, stream);
      member->Reset(stream);
      JoinStreams({run.run_id, 2}, devices, stream);
    }
  });
}

XLA_FFI_DEFINE_HANDLER(kExecute, Execute,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<CUstream>>()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Ctx<ffi::RunId>()
                           .Attr<std::string_view>("step")
                           .Attr<int64_t>("key")
                           .Attr<int64_t>("devices")
                           .RemainingArgs()
                           .RemainingRets());

}  // namespace

XLA_FFI_Handler* MarkerHandler() { return kExecute; }

}  // namespace jx::cuda
