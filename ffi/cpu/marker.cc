#include "cpu/marker.h"

#include "core/site.h"

namespace jx::cpu {
namespace {

// XLA starts a program of several devices only when the last one has ended on all of them. So no
// rank is in a call, and each can reset or close by itself.
ffi::Error Execute(int32_t ordinal, std::string_view step, int64_t key, int64_t, ffi::RemainingArgs,
                   ffi::RemainingRets) {
  return Guard(step, [&] {
    const std::shared_ptr<Member> member = Member::Find(key, ordinal);
    if (!member) return;
    const std::vector<int>& ordinals = member->membership().ordinals;
    for (int peer : ordinals) TakeFromXla(TokenOfDevice(peer));
    if (step == "reset") member->Reset();
    if (step == "close") member->Close(nullptr);
    for (int peer : ordinals) HandToXla(TokenOfDevice(peer));
  });
}

XLA_FFI_DEFINE_HANDLER(kExecute, Execute,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Attr<std::string_view>("step")
                           .Attr<int64_t>("key")
                           .Attr<int64_t>("devices")
                           .RemainingArgs()
                           .RemainingRets());

}  // namespace

XLA_FFI_Handler* MarkerHandler() { return kExecute; }

}  // namespace jx::cpu
