// The CUDA back end's FFI handler of every op. It does not run when a CUDA graph is replayed, so
// all that changes from call to call lives in memory that the kernels read.
#include "core/site.h"
#include "cuda/device.h"
#include "cuda/first_run.h"
#include "cuda/launch.h"
#include "cuda/marker.h"

namespace jx::cuda {
namespace {

struct Site : SiteOf<Site, Context> {
  using SiteOf::SiteOf;
  FirstRun first_run;

  // The view that this site had on a device when it last found its member there, if it ever did.
  std::shared_ptr<const GroupView> LastView(int ordinal, const Member* member) {
    std::lock_guard lock(mutex);
    if (member) views[ordinal] = member->view();
    return views[ordinal];
  }

  std::mutex mutex;
  std::map<int, std::shared_ptr<const GroupView>> views;
};

bool IsCapturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  return cudaStreamIsCapturing(stream, &status) == cudaSuccess &&
         status == cudaStreamCaptureStatusActive;
}

ffi::Error Execute(cudaStream_t stream, int32_t ordinal, Site* site, ffi::RemainingArgs args,
                   ffi::RemainingRets rets, ffi::Dictionary) {
  return Guard(site->name, [&] {
    Call call = site->Decode(args, rets);
    const Device& device = DeviceAt<Device>(ordinal);
    if (site->key == 0) return site->RunAlone(call, {{device, nullptr, {}}, stream});
    std::shared_ptr<Member> member = Member::Find(site->key, ordinal);
    std::shared_ptr<const GroupView> view = site->LastView(ordinal, member.get());
    // If the update of a graph fails, XLA's next run replays it on the old addresses. So after
    // closing, capture the same launches as before. As in any replay, they find the group closed.
    if (!member && !(view && IsCapturing(stream))) {
      return site->RunAlone(call, {{device, nullptr, {}}, stream});
    }
    const Context context{{device, view.get(), view->For(site->call)}, stream};
    if (!member) return site->op.run(call, context);

    auto meet = [&](FirstRun::Stage stage) {
      const std::optional<Failure> failure = site->first_run.Meet(stage, *member, site->call);
      // A graph would fail again at each replay. Its kernels time out by themselves.
      if (failure && !IsCapturing(stream)) LaunchFailure(context, *failure);
    };
    meet(FirstRun::kBeforeLaunch);
    {
      std::lock_guard lock(member->launching);
      site->op.run(call, context);
    }
    meet(FirstRun::kAfterLaunch);
  });
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, Site::Instantiate, ffi::Ffi::BindInstantiate().Attrs(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kExecute, Execute,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<cudaStream_t>>()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Ctx<ffi::State<Site>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

const Backend& backend() {
  static const Backend instance = Backend::Of<Site, Device, Member>(
      Handlers::Of<Site>(kInstantiate, kExecute), MarkerHandlers());
  return instance;
}

}  // namespace jx::cuda
