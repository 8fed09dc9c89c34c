// A marker is a custom call that moves no data. XLA never puts one in a CUDA graph, so its handler
// runs in every run of its program. jax_ext/_primitive/prologue.py starts programs with markers,
// and jax_ext/_setup/markers.py queues programs that have nothing else.
#pragma once

#include <atomic>
#include <functional>
#include <map>

#include "core/attributes.h"
#include "core/member.h"
#include "core/xla_order.h"

namespace jx {

// What markers ask of Python. A healthy run calls none of it, but for a program's first.
struct MarkerHooks {
  // XLA's number of each local device in a program, by ordinal.
  using Partitions = std::map<int, int>;

  int process = 0;  // This one's index.
  // The error of a run whose workspace has failed, or has no member on the device.
  std::function<std::string(int64_t key, int ordinal, std::optional<Failure> failure)> explain;
  // What is wrong with a program's devices, or nothing. `all` says that no local device is missing.
  std::function<std::string(int64_t key, const std::vector<int64_t>& places,
                            const Partitions& partitions, bool all)>
      check_placement;

  static MarkerHooks& Get();
  // Waits for the hooks that are running, and calls no more: a thread that enters an exiting Python
  // aborts the process. Every group has closed by then.
  static void Retire();
};

// The state of one marker of a compiled program, which all local devices share.
class Marker {
 public:
  enum Step {
    kPass,   // Does nothing.
    kReset,  // Resets the group.
    kClose,  // Closes the group.
    kStart,  // Comes first in a program that uses the group. It may have an operand, which is the
             // device's partition number.
    kCount,  // Counts the run, so that no call of it can pair with a peer's call of another run.
  };

  explicit Marker(const Attributes& attributes);
  ~Marker() { TakeFromXla(this); }

  // For `kStart`. Throws if the group is a workspace that has failed or closed. XLA aborts or hangs
  // if a run fails on only some devices, so the first device to come decides for all.
  void Admit(int64_t run, int ordinal);

  // For `kStart`. Until a run has passed, the local devices meet here, and all throw
  // if one of them is not where its rank belongs. `partition` may wait for the device.
  void CheckPlacement(int64_t run, int ordinal, const std::function<int()>& partition);

  // How many of the program's devices are in this process.
  int devices() const;

  const Step step;
  const int64_t key;
  const int64_t program;  // For `kCount` on CPU: what the program's call sites name it.

 private:
  struct Decision {
    std::string error;
    int devices = 0;  // That have read it.
  };

  std::string Decide(int ordinal) const;

  const std::vector<int64_t> devices_;  // By process, or one count for all.
  const bool raises_;
  const std::vector<int64_t> places_;  // Empty if the lowering has checked the placement.
  std::atomic<bool> placed_;
  std::mutex mutex_;
  std::map<int64_t, Decision> decisions_;  // By run.
};

// `Self` is the back end's marker type, which XLA knows by `id`.
template <class Self>
struct MarkerOf : Marker {
  using Marker::Marker;
  static inline ffi::TypeId id = {};

  static ffi::ErrorOr<std::unique_ptr<Self>> Instantiate(ffi::Dictionary all) try {
    auto marker = std::make_unique<Self>(Attributes(all));
    HandToXla(marker.get());
    return marker;
  } catch (const std::exception& error) {
    return ffi::Unexpected(ffi::Error::InvalidArgument(std::string("jax_ext: ") + error.what()));
  }
};

}  // namespace jx
