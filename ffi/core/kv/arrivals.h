// The requests of one queue that can be received, in a form that a host reads without the lock. The
// table follows the status page, and has an age and a record for each slot:
//
//   | ages | records |
//
// A request uses those of one of its slots. Each word of a record carries the low half of the age,
// as in NCCL's LL protocol, so the writer needs no fence: a record with another tag in any word is
// being written, and the reader passes over it.
#pragma once

#include "core/kv/status_page.h"

namespace jx::kv {

inline constexpr int kMaxMetadata = 256;  // Words for each request.

struct Arrivals {
  // The words of a record. Its size is in source pages, and its pages are the target's.
  enum Field { kRequest, kSize, kPages, kMetadata };

  uint64_t* ages;  // 0 for a slot that has no record.
  int32_t slots;
  int32_t metadata_size;

  // From the start of the status page.
  static JX_HOST_DEVICE size_t OffsetOf(int32_t queue, int32_t slots, int32_t metadata_size) {
    return sizeof(StatusPage) + sizeof(uint64_t) * queue * slots * (1 + kMetadata + metadata_size);
  }

  static JX_HOST_DEVICE Arrivals Of(StatusPage* status_page, int32_t queue, int32_t slots,
                                    int32_t metadata_size) {
    std::byte* table =
        reinterpret_cast<std::byte*>(status_page) + OffsetOf(queue, slots, metadata_size);
    return {reinterpret_cast<uint64_t*>(table), slots, metadata_size};
  }

  JX_HOST_DEVICE int32_t fields() const { return kMetadata + metadata_size; }
  JX_HOST_DEVICE uint64_t* RecordOf(int32_t slot) const {
    return ages + slots + size_t(slot) * fields();
  }

  // This and `Erase` are for the lock's holder.
  template <KvBlockLike Block>
  JX_DEVICE void Write(int32_t slot, uint64_t age, int32_t field, int32_t value) const {
    Block::Store(RecordOf(slot) + field, age << 32 | uint32_t(value));
    if (field == fields() - 1) Block::Store(ages + slot, age);
  }

  template <KvBlockLike Block>
  JX_DEVICE void Erase(int32_t slot) const {
    Block::Store(ages + slot, uint64_t(0));
  }
};

}  // namespace jx::kv
