#include "core/rendezvous.h"

#include <atomic>
#include <map>
#include <mutex>
#include <thread>

namespace jx {
namespace {

struct Meeting {
  std::vector<std::shared_ptr<void>> brought;
  std::atomic<bool> complete = false;
};

}  // namespace

std::vector<std::shared_ptr<void>> Rendezvous(Occasion occasion, int count,
                                              std::chrono::seconds patience,
                                              std::shared_ptr<void> brought) {
  using namespace std::chrono;
  static std::mutex mutex;
  static auto& open = *new std::map<Occasion, std::shared_ptr<Meeting>>;

  std::unique_lock lock(mutex);
  const auto meeting = open.try_emplace(occasion, std::make_shared<Meeting>()).first->second;
  meeting->brought.push_back(std::move(brought));
  if (std::ssize(meeting->brought) == count) {
    open.erase(occasion);
    meeting->complete = true;
  }
  lock.unlock();

  // The threads start within microseconds of each other, which is less than a wake-up takes.
  for (const auto start = steady_clock::now(); !meeting->complete;) {
    const auto waited = steady_clock::now() - start;
    if (waited > patience) {
      lock.lock();
      open.erase(occasion);
      return {};
    }
    waited < 2ms ? std::this_thread::yield() : std::this_thread::sleep_for(100us);
  }
  return meeting->brought;
}

}  // namespace jx
