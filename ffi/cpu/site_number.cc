#include "cpu/site_number.h"

namespace jx::cpu {

// The ranks of one process share a site, so any count will do. Across processes the count must not
// depend on what else each has compiled. It is therefore kept by lowering, which the attribute of
// that name tells apart within a process, and XLA makes the sites of equal programs in one order.
// A lowering that only one process compiles twice gets numbers that its peers lack: an error, and
// never a swap.
uint64_t NumberOf(const jx::Site& site) {
  static std::mutex mutex;
  static uint64_t count = 0;
  static auto& copies = *new std::map<std::pair<int64_t, uint64_t>, uint64_t>;
  std::lock_guard lock(mutex);
  if (!site.origin) return ++count;
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  const uint64_t copy = copies[{site.origin->lowering, site.call}]++;
  return ((site.origin->site * kOdd + site.call) * kOdd + copy) | 1ull << 63;
}

}  // namespace jx::cpu
