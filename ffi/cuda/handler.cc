// The CUDA back end's one FFI handler. It does not run when a CUDA graph is replayed, so all that
// changes from call to call lives in memory that the kernels read.
#include "core/site.h"
#include "cuda/device.h"
#include "cuda/first_run.h"
#include "cuda/launch.h"

namespace jx::cuda {
namespace {

struct Site : SiteOf<Site, Context> {
  using SiteOf::SiteOf;
  FirstRun first_run;

  // The reach that this site had on a device when it last found its member there, if it ever did.
  std::shared_ptr<const Reach> LastReach(int ordinal, const Member* member) {
    std::lock_guard lock(mutex);
    if (member) reaches[ordinal] = member->reach();
    return reaches[ordinal];
  }

  std::mutex mutex;
  std::map<int, std::shared_ptr<const Reach>> reaches;
};

bool IsCapturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  return cudaStreamIsCapturing(stream, &status) == cudaSuccess &&
         status == cudaStreamCaptureStatusActive;
}

ffi::Error Execute(cudaStream_t stream, int32_t ordinal, Site* site, ffi::RemainingArgs args,
                   ffi::RemainingRets rets, std::string_view) {
  return site->Guard([&] {
    Call call = site->Decode(args, rets);
    std::shared_ptr<Member> member = Member::Find(site->key, ordinal);
    std::shared_ptr<const Reach> reach = site->LastReach(ordinal, member.get());
    auto launch = [&](const jx::Device& device) {
      site->op.run(call, {{device, reach.get(), reach->For(site->call)}, stream});
    };
    if (!member) {
      // If the update of a graph fails, XLA's next run replays it on the old addresses. So capture
      // the same launches as before. As in any replay, they find the group closed and say so.
      if (reach && IsCapturing(stream)) return launch(DeviceAt<Device>(ordinal));
      return site->RunAlone(call, {{DeviceAt<Device>(ordinal), nullptr, {}}, stream});
    }
    site->first_run.Meet(FirstRun::kBeforeLaunch, *member, site->call);
    {
      std::lock_guard lock(member->launching);
      launch(member->device());
    }
    site->first_run.Meet(FirstRun::kAfterLaunch, *member, site->call);
  });
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, Site::Instantiate,
                       ffi::Ffi::BindInstantiate().Attr<std::string_view>("settings"),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kExecute, Execute,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<cudaStream_t>>()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Ctx<ffi::State<Site>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attr<std::string_view>("settings"),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

const Backend& backend() {
  static const Backend instance = Backend::Of<Site, Device, Member>(kInstantiate, kExecute);
  return instance;
}

}  // namespace jx::cuda
