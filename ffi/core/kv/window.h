// Consecutive entries of a call that have different ids, so that one scan of a directory serves
// them all. A call goes through its windows in order.
#pragma once

#include "core/kv/arguments.h"

namespace jx::kv {

// Beside the statuses: an entry that has none yet, and one that is idle or for another queue.
inline constexpr int32_t kPending = -1, kElsewhere = -2;

struct Entry {
  int32_t request;  // kIdle if it is kElsewhere.
  int32_t status;
  int32_t listed;   // Pages.
  int32_t filled;   // In a receive, the listed pages of which something was sent.
  bool is_bad;      // Its id, its queue or a page.
  bool is_present;  // In the directory.
  bool is_in_ring;  // Cancelled, for a send, and evicted, for a receive.
  bool on_host;     // In a send, its tier.
};

template <KvBlockLike Block>
class Window {
 public:
  // The call's first entries. Those that are for `queue` start as kPending. A barrier.
  JX_DEVICE Window(const Transfer& t, int32_t queue) : t_(t), queue_(queue) { Load(); }

  // Moves on to the next entries, or gives false if there are none. A barrier if it moves.
  JX_DEVICE bool Advance() {
    first_ += count_;
    if (first_ == t_.entries.count) return false;
    Load();
    return true;
  }

  JX_DEVICE int32_t first() const { return first_; }
  JX_DEVICE int32_t count() const { return count_; }
  JX_DEVICE Entry& operator[](int32_t i) const { return stored().at[i]; }

  // The entry with this id, or -1.
  JX_DEVICE int32_t Find(int32_t request) const {
    if (count_ == 1) return (*this)[0].request == request ? 0 : -1;
    JX_NO_UNROLL
    for (uint32_t at = Home(request);; at = Next(at)) {
      const int32_t i = stored().buckets[at];
      if (i < 0 || (*this)[i].request == request) return i < count_ ? i : -1;
    }
  }

  // An entry always has the same thread.
  template <class Body>
  JX_DEVICE void ForEachEntry(Body body) const {
    ForEach<Block>(0, count_, [&](int32_t i) { body(i, (*this)[i]); });
  }

  // `body(entry, position, page)` for all that this queue's entries in a range have listed.
  template <class Body>
  JX_DEVICE void ForEachPage(int32_t begin, int32_t end, Body body) const {
    const uint32_t length = t_.pages.length;
    const int32_t* pages = t_.pages.entries + first_ * length;
    ForEach<Block>(begin * length, end * length, [&](uint32_t at) {
      const int32_t page = pages[at];
      if (page == kSkipped) return;
      const int32_t i = t_.entries.Of(at, length);
      if ((*this)[i].status != kElsewhere) body(i, int32_t(at - i * length), page);
    });
  }

  // Gives the call this queue's statuses. True if any is kOk. A barrier.
  JX_DEVICE bool Report() const {
    bool none = true;
    ForEachEntry([&](int32_t i, const Entry& entry) {
      if (entry.status != kElsewhere) t_.entries.statuses[first_ + i] = entry.status;
      none &= entry.status != kOk;
    });
    return !Block::All(none);
  }

 private:
  static constexpr int kSparseness = 8;  // Most searches are for an id that is not there.

  struct Stored {
    Entry at[Block::kWindow];
    // A hash table of the first entry with each id. -1 is empty.
    int32_t buckets[kSparseness * Block::kWindow];
  };

  static JX_DEVICE Stored& stored() { return Block::template Shared<Stored>(); }
  JX_DEVICE uint32_t Home(uint32_t id) const { return uint64_t(id * 0x9e3779b1) * buckets_ >> 32; }
  JX_DEVICE uint32_t Next(uint32_t at) const { return (at + 1) & (buckets_ - 1); }

  JX_DEVICE void Insert(int32_t i, int32_t request) const {
    uint32_t at = Home(request);
    JX_NO_UNROLL
    for (int32_t expected = -1;;) {
      const int32_t held = Block::AtomicCas(&stored().buckets[at], expected, i);
      if (held == expected) return;
      const bool is_same_id = (*this)[held].request == request;
      if (is_same_id && held < i) return;
      expected = is_same_id ? held : -1;
      if (!is_same_id) at = Next(at);
    }
  }

  JX_DEVICE void Load() {
    count_ = Min(+Block::kWindow, t_.entries.count - first_);
    Block::Sync();
    ForEachEntry([&](int32_t i, Entry& entry) {
      const int32_t request = t_.entries.requests[first_ + i];
      entry = {kIdle, kElsewhere};
      if (t_.entries.IsIdle(first_ + i) || t_.QueueOf(first_ + i) != queue_) return;
      entry = {request, kPending, 0, 0, request < 0 || t_.HasBadQueue(first_ + i)};
    });
    Block::Sync();
    if (count_ > 1) Index();
    ForEachPage(0, count_, [&](int32_t i, int32_t, int32_t page) {
      Block::AtomicIncrement(&(*this)[i].listed);
      if (!t_.pages.InPool(page)) (*this)[i].is_bad = true;
    });
    Block::Sync();
  }

  // Fills the hash table, and ends the window at the first id that comes again.
  JX_DEVICE void Index() {
    buckets_ = 64;
    while (buckets_ < kSparseness * count_) buckets_ *= 2;
    ForEach<Block>(0, buckets_, [&](int32_t at) { stored().buckets[at] = -1; });
    Block::Sync();
    ForEachEntry([&](int32_t i, const Entry& entry) {
      if (entry.request >= 0) Insert(i, entry.request);
    });
    Block::Sync();
    int32_t cut = 0;
    ForEachEntry([&](int32_t i, const Entry& entry) {
      if (entry.request >= 0 && Find(entry.request) != i) cut = Max(cut, count_ - i);
    });
    count_ -= Largest<Block>(cut);
  }

  const Transfer& t_;
  const int32_t queue_;
  int32_t first_ = 0, count_ = 0;
  int32_t buckets_ = 0;  // In use.
};

}  // namespace jx::kv
