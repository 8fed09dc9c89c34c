#include "cpu/refusal.h"

#include <pthread.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "core/rendezvous.h"

namespace jx::cpu {
namespace {

struct RefusedRun {
  int devices = 0;                // Whose marker has come,
  std::set<std::string> threads;  // and the ids of the threads that it came on.
  std::vector<xla::ffi::Promise> held;
};

std::mutex mutex;
auto& refused = *new std::map<int64_t, RefusedRun>;

// Whether one of `threads`, or of XLA's pool, is awake. Its `stat` starts "id (name) state".
bool IsXlaRunning(const std::set<std::string>& threads) {
  std::error_code ignored;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task", ignored)) {
    std::string stat;
    std::getline(std::ifstream(thread.path() / "stat"), stat);
    const bool is_xlas =
        threads.contains(thread.path().filename()) || stat.find("XLAEigen") != stat.npos;
    if (is_xlas && !stat.empty() && stat.find(") S ") == stat.npos) return true;
  }
  return false;
}

void EndWhenIdle(int64_t run, int devices, xla::ffi::Error error) {
  using namespace std::chrono;
  pthread_setname_np(pthread_self(), "refused run");  // It has inherited one of XLA's.
  auto is_idle = [&] {
    std::unique_lock lock(mutex);
    if (refused[run].devices < devices) return false;
    const std::set<std::string> threads = refused[run].threads;
    lock.unlock();
    return !IsXlaRunning(threads);
  };
  // One look is not enough: a thread may wake another that was seen asleep.
  const auto deadline = steady_clock::now() + kStartPatience;
  for (int idle = 0; idle < 3 && steady_clock::now() < deadline;) {
    std::this_thread::sleep_for(200us);
    idle = is_idle() ? idle + 1 : 0;
  }
  std::unique_lock lock(mutex);
  RefusedRun ended = std::move(refused.extract(run).mapped());
  lock.unlock();
  for (xla::ffi::Promise& each : ended.held) each.SetError(error);
}

}  // namespace

void Refuse(int64_t run, int devices, xla::ffi::Error error, xla::ffi::Promise marker) {
  if (devices == 1) return marker.SetError(std::move(error));
  std::lock_guard lock(mutex);
  RefusedRun& entry = refused[run];
  entry.held.push_back(std::move(marker));
  entry.threads.insert(std::to_string(gettid()));
  if (entry.devices++ == 0) std::thread(EndWhenIdle, run, devices, std::move(error)).detach();
}

bool Gate::Holds(int64_t run, const xla::ffi::Promise& call) {
  std::lock_guard lock(mutex);
  const auto found = refused.find(run);
  if (found == refused.end()) open_for_ = run;
  if (open_for_ == run) return false;
  found->second.held.push_back(call);
  return true;
}

}  // namespace jx::cpu
