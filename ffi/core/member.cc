#include "core/member.h"

#include <atomic>
#include <map>
#include <stdexcept>

namespace jx {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::pair<int64_t, int>, std::shared_ptr<Member>> members;
};

// Never destroyed: XLA's threads may outlive static destructors.
Registry& registry() {
  static auto& instance = *new Registry;
  return instance;
}

}  // namespace

Member::Member(Device& device, Membership membership)
    : device_(device),
      membership_(std::move(membership)),
      report_(device.AllocateHost(sizeof(Failure), Sharing::kNone)),
      peers_{} {
  static std::atomic<uint32_t> generations = 0;
  const Segments& buffers = membership_.buffers;
  if (buffers.size() > kMaxRanks) throw std::invalid_argument("a group has at most 16 ranks");
  const Segment& own = *buffers.at(membership_.rank);
  peers_.generation = generations += 2;
  peers_.rank = membership_.rank;
  peers_.size = buffers.size();
  peers_.layout = Layout::Of(own.nbytes());
  peers_.own = own.address();
  for (size_t i = 0; i < buffers.size(); i++) peers_.buffers[i] = buffers[i]->address();
  peers_.report = reinterpret_cast<Failure*>(report_->address());
  peers_.timeout_ns = Min(membership_.timeout * 1e9, 1e18);
  peers_.control = device.TakeControl();
  Reach reach{peers_, membership_.multiprocessors, {}};
  for (const auto& each : membership_.attachments) reach.attachments.push_back(each->address());
  reach_ = std::make_shared<Reach>(std::move(reach));
}

Member::~Member() { device_.ReturnControl(peers_.control); }

void Member::Open(const std::shared_ptr<Member>& member) {
  member->Reset();
  std::lock_guard lock(registry().mutex);
  registry().members[{member->membership_.key, member->device_.ordinal()}] = member;
}

std::shared_ptr<Member> Member::Find(int64_t key, int ordinal) {
  std::lock_guard lock(registry().mutex);
  auto found = registry().members.find({key, ordinal});
  return found == registry().members.end() ? nullptr : found->second;
}

void Member::Reset() {
  const Layout& layout = peers_.layout;
  device_.Fill(peers_.own, 0, Layout::kHeaderBytes);
  device_.Fill(peers_.own + layout.WordsOffset(0), 0xff, 2 * layout.words_bytes);
  const Control control{peers_.generation, uint64_t(kFirstEpoch) << 32};
  device_.Copy(peers_.control, &control, sizeof control);
  std::lock_guard lock(mutex_);
  *peers_.report = {};
  host_failure_.reset();
}

void Member::Close() {
  {
    std::lock_guard lock(registry().mutex);
    registry().members.erase({membership_.key, device_.ordinal()});
  }
  device_.FillWords(&peers_.control->state, 0, 1);
  Drain();
}

void Member::Fail(const Failure& failure) {
  std::lock_guard lock(mutex_);
  if (host_failure_) return;
  host_failure_ = failure;
  device_.FillWords(&peers_.control->state, peers_.generation + 1, 1);
}

std::optional<Failure> Member::failure() const {
  std::lock_guard lock(mutex_);
  Cause cause = std::atomic_ref(peers_.report->cause).load(std::memory_order_acquire);
  return cause == Cause::kNone ? host_failure_ : *peers_.report;
}

void Member::Announce(uint64_t call) {
  if (failure()) return;  // A failed rank never posts.
  for (int peer = 0; peer < peers_.size; peer++) {
    if (membership_.ordinals[peer] >= 0) continue;
    uint64_t clock;
    device_.Copy(&clock, &peers_.control->clock, sizeof clock);
    const uint32_t epoch = EpochOf(clock);
    const uint64_t greeting = Greeting(epoch, call);
    device_.Copy(&peers_.header(peer)->greetings[epoch % 2][peers_.rank], &greeting,
                 sizeof greeting);
  }
}

// The dead rank's entry has no other writer. Copies need no multiprocessor, which a waiting grid
// may not leave.
void Member::Mourn(int peer) {
  const Failure failure{Cause::kLost, int16_t(peers_.rank), int16_t(peer), 0, 0};
  const uint32_t alarm = peer + 1;
  device_.Copy(&peers_.header()->failures[peer], &failure, sizeof failure);
  device_.Copy(&peers_.header()->alarm, &alarm, sizeof alarm);
}

}  // namespace jx
