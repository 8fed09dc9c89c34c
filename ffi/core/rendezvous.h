// Where the threads that run one program on this process's devices meet.
#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <vector>

namespace jx {

// XLA's number of the run, and an address that stands for the purpose of the meeting.
using Occasion = std::pair<int64_t, const void*>;

// At the start of a run. A device that never comes has failed in XLA, which ends the process if the
// others do not return within 10 s. They go on, since their kernels have deadlines.
inline constexpr std::chrono::seconds kStartPatience{5};

// For a short section that all of a run's threads reach at once. A thread that slept on the mutex
// would take far longer to wake than the section lasts, so it spins first.
std::unique_lock<std::mutex> LockSpinning(std::mutex& mutex);

// Returns what each of `count` threads has brought, or nothing if they do not all come in time.
std::vector<std::shared_ptr<void>> Rendezvous(Occasion occasion, int count,
                                              std::chrono::seconds patience,
                                              std::shared_ptr<void> brought);

}  // namespace jx
