// How the blocks of one rank learn that a stage's result is complete.
//
// The counter is a word of the rank's own Lamport buffer, so it starts as the sentinel, which is
// -1. Each writer adds 1 with a release. Each reader acquires until all writers have, and then adds
// 1 too. The last reader puts the sentinel back.
#pragma once

#include "core/exchange.h"

namespace jx::chain {

template <class Block>
class Counter {
 public:
  JX_DEVICE Counter(Exchange<Block>& exchange, uint32_t slot)
      : exchange_(exchange), word_(exchange.AddressOf(slot)->words) {}

  // By one thread, after a barrier of those that wrote.
  JX_DEVICE void AddWriter() const {
    if (!exchange_.ok()) return;
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(word_) : "memory");
  }

  // The writers may be waiting for a peer. With the grace they give up first, and name that peer.
  JX_DEVICE bool AwaitWriters(uint32_t writers, uint64_t grace_ns) const {
    auto has_all = [&] {
      uint32_t count;
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(word_) : "memory");
      return count - kSentinel >= writers;
    };
    return exchange_.Wait(exchange_.rank(), has_all, grace_ns);
  }

  JX_DEVICE void AddReader(uint32_t writers, uint32_t readers) const {
    if (!exchange_.ok()) return;
    if (atomicAdd(word_, 1) - kSentinel == writers + readers - 1) Block::Store(word_, +kSentinel);
  }

 private:
  Exchange<Block>& exchange_;
  uint32_t* word_;
};

}  // namespace jx::chain
