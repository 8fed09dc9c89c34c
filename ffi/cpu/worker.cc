#include "cpu/worker.h"

#include <pthread.h>

#include <algorithm>

#include "core/watchdog.h"
#include "cpu/block.h"

namespace jx::cpu {

Worker::Worker(jx::Device& device, Membership membership)
    : Member(device, std::move(membership)), thread_([this] { Serve(); }) {
  pthread_setname_np(thread_.native_handle(), "jax_ext rank");
}

bool Worker::Submit(Job job) {
  std::lock_guard lock(mutex_);
  if (stopping_) return false;
  jobs_.push_back(std::move(job));
  changed_.notify_all();
  return true;
}

void Worker::Drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return jobs_.empty(); });
}

uint16_t Worker::CountRun(int64_t program, int64_t id) {
  std::lock_guard lock(mutex_);
  Runs& runs = runs_[program];
  if (runs.last != id) runs = {id, uint16_t(runs.count + 1)};
  return runs.count;
}

void Worker::Reset(Stream stream) {
  Member::Reset(stream);
  std::lock_guard lock(mutex_);
  runs_.clear();
}

void Worker::Release() {
  Join();
  Member::Release();
}

void Worker::Join() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    changed_.notify_all();
  }
  if (thread_.joinable()) thread_.join();
}

void Worker::Serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    lock.unlock();
    auto job = membership().rank == 0 ? Lead() : Follow();
    // XLA goes on with the program inside this, so the next call of a chain is queued from
    // this very thread and costs no wake-up.
    job->run();
    lock.lock();
    jobs_.erase(job);
    changed_.notify_all();
  }
}

// One word is enough: rank 0 finishes a call only after every rank has begun it.
std::list<Job>::iterator Worker::Lead() {
  std::lock_guard lock(mutex_);
  Peers group = view()->For(0);
  if (Block::Load(&group.control->state) == group.generation) {
    for (int peer = 1; peer < group.size; peer++) {
      Block::Store(&group.header(peer)->next_site, jobs_.front().site);
    }
  }
  return jobs_.begin();
}

std::list<Job>::iterator Worker::Follow() {
  std::unique_lock lock(mutex_);
  const Peers group = view()->For(jobs_.front().call);
  const uint32_t epoch = EpochOf(Block::Load(&group.control->clock));
  uint64_t since = 0;
  for (uint32_t spins = 1; Block::Load(&group.control->state) == group.generation; spins++) {
    const uint64_t handshake = Block::Load(&group.header()->handshakes[epoch % 2][0]);
    const uint64_t site = Block::Load(&group.header()->next_site);
    // Rank 0 names a site before its handshake, so this is an announcement. Any call will report
    // it.
    if (!site && IsFrom(epoch, handshake) && CallOf(handshake)) break;
    auto job = std::ranges::find(jobs_, site, &Job::site);
    if (job != jobs_.end()) {
      Block::Store(&group.header()->next_site, uint64_t(0));
      return job;
    }
    lock.unlock();
    if (!Block::Spin(spins)) {
      // Other calls than the one ready here are no error yet: that one may still come.
      uint64_t now = Block::Now();
      if (!since) {
        since = now;
        for (int peer = 0; peer < group.size; peer++) {
          Block::Store(&group.header(peer)->stuck[group.rank], Handshake(epoch, group.call));
        }
      }
      bool hopeless = now > since + group.timeout_ns || Block::Load(&group.header()->alarm);
      if (spins % (Block::kSpins * kMaxRanks) == 0) hopeless |= IsStopped<Block>(group);
      if (hopeless && GiveUp<Block>(group)) Report<Block>(group, epoch, 0);
    }
    lock.lock();
  }
  return jobs_.begin();
}

}  // namespace jx::cpu
