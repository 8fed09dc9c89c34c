// The thread that runs one rank's calls, in the order that rank 0 runs them.
//
// XLA:CPU starts independent calls in a different order on each rank, so a handler only queues
// its call. Rank 0 takes its oldest and tells the others which site it is from.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <thread>

#include "core/member.h"

namespace jx::cpu {

struct Job {
  uint64_t site;  // Not 0, and the same on every rank.
  uint64_t call;
  std::function<void()> run;
};

class Worker : public Member {
 public:
  Worker(jx::Device& device, Membership membership);
  ~Worker() override { Join(); }

  // False if the worker has closed.
  bool Submit(Job job);

  // How many runs of a program this rank has begun since its last reset, with XLA's run `id`. It
  // wraps. A run's marker and its calls all ask, because XLA starts them in any order.
  uint16_t CountRun(int64_t program, int64_t id);

  void Drain() override;
  void Reset(Stream stream) override;
  void Release() override;

 private:
  struct Runs {
    std::optional<int64_t> last;
    uint16_t count = 0;
  };

  void Serve();
  void Join();
  // Returns the job to run, which after a failure is simply the oldest.
  std::list<Job>::iterator Lead();
  std::list<Job>::iterator Follow();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Job> jobs_;           // A job stays until it has run.
  std::map<int64_t, Runs> runs_;  // By program.
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace jx::cpu
