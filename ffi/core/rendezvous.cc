#include "core/rendezvous.h"

#include <atomic>
#include <map>
#include <thread>

namespace jx {
namespace {

using namespace std::chrono;

// Whether `done` became true within about the time that it takes to wake a thread.
template <class Done>
bool Spin(Done done) {
  if (done()) return true;
  for (const auto end = steady_clock::now() + 20us; steady_clock::now() < end;) {
    if (done()) return true;
  }
  return false;
}

struct Meeting {
  std::vector<std::shared_ptr<void>> brought;
  std::atomic<bool> complete = false;
};

}  // namespace

std::unique_lock<std::mutex> LockSpinning(std::mutex& mutex) {
  if (!Spin([&] { return mutex.try_lock(); })) mutex.lock();
  return {mutex, std::adopt_lock};
}

std::vector<std::shared_ptr<void>> Rendezvous(Occasion occasion, int count,
                                              std::chrono::seconds patience,
                                              std::shared_ptr<void> brought) {
  static std::mutex mutex;
  static auto& open = *new std::map<Occasion, std::shared_ptr<Meeting>>;

  std::unique_lock lock = LockSpinning(mutex);
  const auto [entry, is_first] = open.try_emplace(occasion);
  if (is_first) entry->second = std::make_shared<Meeting>();
  const std::shared_ptr<Meeting> meeting = entry->second;
  meeting->brought.push_back(std::move(brought));
  if (std::ssize(meeting->brought) == count) {
    open.erase(entry);
    meeting->complete = true;
  }
  lock.unlock();

  // The threads start within microseconds of each other, which is less than a wake-up takes.
  if (Spin([&] { return meeting->complete.load(); })) return meeting->brought;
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
