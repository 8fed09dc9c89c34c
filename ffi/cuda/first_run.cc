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
  struct Waiter {
    uint64_t call;
    std::optional<Failure> failure;  // From the first of the group to give up.
  };
  std::map<std::pair<int64_t, int>, Waiter*> waiting;  // By key and ordinal.
};

Lobby& lobby() {
  static auto& instance = *new Lobby;
  return instance;
}

}  // namespace

std::optional<Failure> FirstRun::Meet(Stage stage, const Member& member, uint64_t call) {
  const Membership& group = member.membership();
  const int own = member.device().ordinal();
  auto missing = [&] {
    return std::ranges::find_if(
        group.ordinals, [&](int ordinal) { return ordinal >= 0 && reached_[ordinal] < stage; });
  };
  std::unique_lock lock(lobby().mutex);
  if (reached_[own] >= stage) return {};
  reached_[own] = stage;
  Lobby::Waiter waiter{call, {}};
  lobby().waiting[{group.key, own}] = &waiter;
  lobby().changed.notify_all();

  using namespace std::chrono;
  const auto deadline = steady_clock::now() + nanoseconds(member.view()->peers.timeout_ns);
  // A kernel that fails cannot notify.
  while (missing() != group.ordinals.end() && !waiter.failure && !member.failure()) {
    if (steady_clock::now() < deadline) {
      lobby().changed.wait_for(lock, 10ms);
      continue;
    }
    Failure failure{Cause::kTimeout, int16_t(group.rank),
                    int16_t(missing() - group.ordinals.begin()), call, 0};
    auto elsewhere = lobby().waiting.find({group.key, *missing()});
    if (elsewhere != lobby().waiting.end()) {
      failure.cause = Cause::kMismatch;
      failure.peer_call = elsewhere->second->call;
    }
    waiter.failure = failure;
    for (int ordinal : group.ordinals) {
      auto other = lobby().waiting.find({group.key, ordinal});
      if (other != lobby().waiting.end()) other->second->failure = failure;
    }
    lobby().changed.notify_all();
  }
  lobby().waiting.erase({group.key, own});
  return waiter.failure;
}

}  // namespace jx::cuda
