#include "cuda/first_run.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>

namespace jx::cuda {
namespace {

// Shared by all sites, so that a rank which gives up can say where the missing one is.
struct Lobby {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::pair<int64_t, int>, uint64_t> waiting;  // The call, by key and ordinal.
};

Lobby& lobby() {
  static auto& instance = *new Lobby;
  return instance;
}

}  // namespace

void FirstRun::Meet(Stage stage, Member& member, uint64_t call) {
  const Membership& group = member.membership();
  const int own = member.device().ordinal();
  auto missing = [&] {
    return std::ranges::find_if(
        group.ordinals, [&](int ordinal) { return ordinal >= 0 && reached_[ordinal] < stage; });
  };
  std::unique_lock lock(lobby().mutex);
  if (reached_[own] >= stage) return;
  reached_[own] = stage;
  lobby().waiting[{group.key, own}] = call;
  lobby().changed.notify_all();

  std::chrono::nanoseconds timeout(member.reach()->peers.timeout_ns);
  auto done = [&] { return missing() == group.ordinals.end() || member.failure(); };
  if (!lobby().changed.wait_for(lock, timeout, done)) {
    Failure failure{Cause::kTimeout, int16_t(group.rank),
                    int16_t(missing() - group.ordinals.begin()), call, 0};
    auto elsewhere = lobby().waiting.find({group.key, *missing()});
    if (elsewhere != lobby().waiting.end()) {
      failure.cause = Cause::kMismatch;
      failure.peer_call = elsewhere->second;
    }
    for (int ordinal : group.ordinals) {
      if (auto local = Member::Find(group.key, ordinal)) local->Fail(failure);
    }
    lobby().changed.notify_all();
  }
  lobby().waiting.erase({group.key, own});
}

}  // namespace jx::cuda
