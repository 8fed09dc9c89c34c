#include "cpu/marker.h"

#include "core/marker.h"
#include "cpu/refusal.h"
#include "cpu/worker.h"

namespace jx::cpu {
namespace {

struct Marker : MarkerOf<Marker> {
  using MarkerOf::MarkerOf;
};

// XLA starts a program of several devices only when the last one has ended on all of them. So no
// rank is in a call, and each can reset or close by itself.
void ChangeGroup(const Marker& marker, int ordinal) {
  const std::shared_ptr<Member> member = Member::Find(marker.key, ordinal);
  if (!member) return;
  const std::vector<int>& ordinals = member->membership().ordinals;
  for (int peer : ordinals) TakeFromXla(TokenOfDevice(peer));
  if (marker.step == Marker::kReset) member->Reset();
  if (marker.step == Marker::kClose) member->Close(nullptr);
  for (int peer : ordinals) HandToXla(TokenOfDevice(peer));
}

void CountRun(const Marker& marker, int64_t run, int ordinal) {
  if (const std::shared_ptr<Member> member = Member::Find(marker.key, ordinal)) {
    static_cast<Worker&>(*member).CountRun(marker.program, run);
  }
}

ffi::Future Execute(int32_t ordinal, ffi::RunId run, Marker* marker, ffi::RemainingArgs args,
                    ffi::RemainingRets, ffi::Dictionary) {
  TakeFromXla(marker);
  ffi::Error error = Guard({}, [&] {
    if (marker->step < Marker::kStart) return ChangeGroup(*marker, ordinal);
    if (marker->step == Marker::kCount) return CountRun(*marker, run.run_id, ordinal);
    marker->Admit(run.run_id, ordinal);
    marker->CheckPlacement(run.run_id, ordinal,
                           [&] { return *args.get<ffi::BufferR0<ffi::U32>>(0)->typed_data(); });
  });
  HandToXla(marker);
  ffi::Promise promise;
  ffi::Future future(promise);
  if (error.success()) {
    promise.SetAvailable();
  } else {
    Refuse(run.run_id, marker->devices(), std::move(error), std::move(promise));
  }
  return future;
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, Marker::Instantiate, ffi::Ffi::BindInstantiate().Attrs());
XLA_FFI_DEFINE_HANDLER(kExecute, Execute,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Ctx<ffi::RunId>()
                           .Ctx<ffi::State<Marker>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs());

}  // namespace

Handlers MarkerHandlers() { return Handlers::Of<Marker>(kInstantiate, kExecute); }

}  // namespace jx::cpu
