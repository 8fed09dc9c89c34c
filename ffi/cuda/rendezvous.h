// Where the threads that run one program on this process's devices meet.
#pragma once

#include <chrono>
#include <memory>
#include <vector>

namespace jx::cuda {

using Occasion = std::pair<int64_t, int>;  // XLA's number of the run, and a step within it.

// Returns what each of `count` threads has brought, or nothing if they do not all come in time.
std::vector<std::shared_ptr<void>> Rendezvous(Occasion occasion, int count,
                                              std::chrono::seconds patience,
                                              std::shared_ptr<void> brought);

}  // namespace jx::cuda
