#include "core/member.h"

#include <pthread.h>

#include <atomic>
#include <climits>
#include <map>
#include <stdexcept>

namespace jx {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::pair<int64_t, int>, std::shared_ptr<Member>> members;
  std::map<int64_t, int> sites;  // By key.
};

// Never destroyed: XLA's threads may outlive static destructors. A forked child starts an empty
// one, and so neither uses nor destroys its parent's members.
Registry* registry = [] {
  pthread_atfork(nullptr, nullptr, [] { registry = new Registry; });
  return new Registry;
}();

}  // namespace

SiteCount::SiteCount(int64_t key) : key_(key) {
  std::lock_guard lock(registry->mutex);
  registry->sites[key_]++;
}

SiteCount::~SiteCount() {
  std::lock_guard lock(registry->mutex);
  if (--registry->sites[key_] <= 0) registry->sites.erase(key_);
}

bool SiteCount::Any(int64_t key) {
  std::lock_guard lock(registry->mutex);
  return registry->sites.contains(key);
}

Member::Member(Device& device, Membership membership)
    : device_(device), membership_(std::move(membership)), mailbox_(device.TakePage()) {
  static std::atomic<uint32_t> generations = 0;
  const Segments& buffers = membership_.buffers;
  if (buffers.size() > kMaxRanks) throw std::invalid_argument("a group has at most 16 ranks");
  const Segment& own = *buffers.at(membership_.rank);
  auto view = std::make_shared<GroupView>();
  view->sm_count = membership_.sm_count;
  for (const auto& each : membership_.attachments) view->attachments.push_back(each->address());
  Peers& peers = view->peers;
  peers.generation = generations += 2;
  peers.rank = membership_.rank;
  peers.size = buffers.size();
  peers.layout = Layout::Of(own.nbytes());
  peers.own = own.address();
  for (size_t i = 0; i < buffers.size(); i++) peers.buffers[i] = buffers[i]->address();
  peers.mailbox = reinterpret_cast<Mailbox*>(mailbox_->address());
  peers.timeout_ns = Min(membership_.timeout * 1e9, 1e18);
  peers.control = device.TakeControl();
  view_ = std::move(view);
}

Member::~Member() { device_.ReturnControl(view_->peers.control); }

void Member::Open(const std::shared_ptr<Member>& member) {
  member->Reset();
  std::lock_guard lock(registry->mutex);
  registry->members[{member->membership_.key, member->device_.ordinal()}] = member;
}

std::shared_ptr<Member> Member::Find(int64_t key, int ordinal) {
  std::lock_guard lock(registry->mutex);
  auto found = registry->members.find({key, ordinal});
  return found == registry->members.end() ? nullptr : found->second;
}

std::optional<std::pair<int, Failure>> Member::FirstFailure(int64_t key) {
  std::lock_guard lock(registry->mutex);
  const auto end = registry->members.end();
  for (auto each = registry->members.lower_bound({key, INT_MIN});
       each != end && each->first.first == key; ++each) {
    if (auto failure = each->second->failure()) return {{each->first.second, *failure}};
  }
  return {};
}

bool Member::HideIfUnused(int64_t key) {
  std::lock_guard lock(registry->mutex);
  if (registry->sites.contains(key)) return false;
  std::erase_if(registry->members, [&](const auto& entry) { return entry.first.first == key; });
  return true;
}

void Member::Reset(Stream stream) {
  const Peers& peers = view_->peers;
  auto fill = [&](void* to, uint32_t word, size_t nbytes = sizeof(uint32_t)) {
    device_.FillWords(to, word, nbytes, stream);
  };
  const uint32_t resets = ++resets_;
  fill(peers.own, 0, Layout::kHeaderBytes);
  fill(peers.own + peers.layout.LamportOffset(0), ~0u, 2 * peers.layout.lamport_bytes);
  fill(peers.mailbox, 0, sizeof(Mailbox));
  fill(&peers.mailbox->resets, resets);
  auto* clock = reinterpret_cast<uint32_t*>(&peers.control->clock);
  fill(clock, 0);
  fill(clock + 1, kFirstEpoch);
  fill(&peers.control->state, peers.generation);
}

void Member::Close(Stream stream) {
  std::lock_guard launch(launching);
  device_.FillWords(&view_->peers.control->state, 0, sizeof(uint32_t), stream);
  std::lock_guard lock(registry->mutex);
  registry->members.erase({membership_.key, device_.ordinal()});
}

void Member::Release() {
  membership_.buffers.clear();
  membership_.attachments.clear();
}

std::optional<Failure> Member::failure() const {
  Mailbox& mailbox = *view_->peers.mailbox;
  if (std::atomic_ref(mailbox.resets) != resets_) return {};
  if (std::atomic_ref(mailbox.failure.cause) == Cause::kNone) return {};
  const Failure copy = mailbox.failure;
  // A reset may have begun to clear it.
  return copy.cause == Cause::kNone ? std::nullopt : std::optional(copy);
}

uint64_t Member::waited_at() const { return std::atomic_ref(view_->peers.mailbox->waited_at); }

void Member::Stop(int peer) { std::atomic_ref(view_->peers.mailbox->stop) = peer + 1; }

std::optional<uint32_t> Member::AwaitedEpoch() const {
  const Peers& peers = view_->peers;
  uint64_t clock;
  Header header;
  device_.Copy(&clock, &peers.control->clock, sizeof clock);
  device_.Copy(&header, peers.header(), sizeof header);
  const uint32_t epoch = EpochOf(clock);
  for (int peer = 0; peer < peers.size; peer++) {
    for (uint64_t handshake : {header.handshakes[epoch % 2][peer], header.stuck[peer]}) {
      if (IsFrom(epoch, handshake) && CallOf(handshake)) return epoch;
    }
  }
  return {};
}

void Member::Announce(uint64_t call) {
  if (failure()) return;  // A failed rank never sends.
  const Peers& peers = view_->peers;
  for (int peer = 0; peer < peers.size; peer++) {
    if (membership_.ordinals[peer] >= 0) continue;
    uint64_t clock;
    device_.Copy(&clock, &peers.control->clock, sizeof clock);
    const uint32_t epoch = EpochOf(clock);
    const uint64_t handshake = Handshake(epoch, call);
    device_.Copy(&peers.header(peer)->handshakes[epoch % 2][peers.rank], &handshake,
                 sizeof handshake);
  }
}

}  // namespace jx
