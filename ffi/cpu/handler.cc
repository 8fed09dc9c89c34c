// The CPU back end's FFI handler of every op.
#include "core/site.h"
#include "cpu/device.h"
#include "cpu/marker.h"
#include "cpu/refusal.h"
#include "cpu/site_number.h"
#include "cpu/worker.h"

namespace jx::cpu {
namespace {

struct Site : SiteOf<Site, Context> {
  using SiteOf::SiteOf;
  const uint64_t number = NumberOf(*this);
  Gate gate;
};

// A call that runs after its handler has returned, and so keeps its own copy of the shapes.
struct QueuedCall {
  explicit QueuedCall(Call decoded) : call(std::move(decoded)) {
    for (Buffer& buffer : call.buffers) {
      buffer.dims = shapes.emplace_back(buffer.dims.begin(), buffer.dims.end());
    }
  }
  Call call;
  std::vector<std::vector<int64_t>> shapes;
};

// XLA orders the calls of a device that share a buffer, and destroys a site after its last call.
void Complete(const Site* site, int ordinal, ffi::Promise promise, ffi::Error error) {
  HandToXla(&site->key);
  HandToXla(TokenOfDevice(ordinal));
  error.success() ? promise.SetAvailable() : promise.SetError(std::move(error));
}

// A call of a group never blocks here, and completes on its own rank's thread. Either would
// deadlock beside XLA's collectives.
ffi::Future Execute(int32_t ordinal, ffi::RunId run_id, Site* site, ffi::RemainingArgs args,
                    ffi::RemainingRets rets, ffi::Dictionary) {
  TakeFromXla(site);
  TakeFromXla(TokenOfDevice(ordinal));
  ffi::Promise promise;
  ffi::Future future(promise);
  if (site->gate.Holds(run_id.run_id, promise)) return future;
  bool queued = false;
  ffi::Error error = Guard(site->name, [&] {
    if (auto member = Member::Find(site->key, ordinal)) {
      auto* worker = static_cast<Worker*>(member.get());
      const uint64_t call =
          InRun(site->call, site->program ? worker->CountRun(site->program, run_id.run_id) : 0);
      auto run = [=, own = std::make_shared<QueuedCall>(site->Decode(args, rets))] {
        const GroupView& view = *worker->view();
        Context context{worker->device(), &view, view.For(call)};
        Complete(site, ordinal, promise,
                 Guard(site->name, [&] { site->op.run(own->call, context); }));
      };
      queued = worker->Submit({site->number, call, std::move(run)});
    }
    if (!queued) site->RunAlone(site->Decode(args, rets), {DeviceAt<Device>(ordinal), nullptr, {}});
  });
  if (!queued) Complete(site, ordinal, promise, std::move(error));
  return future;
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, Site::Instantiate, ffi::Ffi::BindInstantiate().Attrs());
XLA_FFI_DEFINE_HANDLER(kExecute, Execute,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Ctx<ffi::RunId>()
                           .Ctx<ffi::State<Site>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs());

}  // namespace

const Backend& backend() {
  static const Backend instance = Backend::Of<Site, Device, Worker>(
      Handlers::Of<Site>(kInstantiate, kExecute), MarkerHandlers());
  return instance;
}

}  // namespace jx::cpu
