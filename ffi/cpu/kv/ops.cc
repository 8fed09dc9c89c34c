#include "core/kv/ops.h"

#include "cpu/kv/block.h"

namespace jx::cpu {
namespace {

struct Memory {
  template <class Word>
  static Word Read(const std::byte* from) {
    Word word;
    memcpy(&word, from, sizeof word);
    return word;
  }
  template <class Word>
  static void Write(std::byte* to, const Word& word) {
    memcpy(to, &word, sizeof word);
  }
};

template <class Body>
void ForEachStep(const kv::CopyDescriptor& copy, Body body) {
  const kv::Work& work = *copy.work;
  for (const kv::Piece& piece : std::span(work.pieces(), work.count)) {
    for (uint32_t index = 0; index < copy.steps; index++) body(copy.Find(piece, index));
  }
}

struct Kernels {
  using Context = cpu::Context;
  static constexpr int64_t kLongRun = 128;

  template <class Phase>
  static void Run(const Context&, const kv::Transfer& transfer) {
    Phase::template Run<KvBlock>(transfer);
  }

  template <class Phase>
  static constexpr auto RunFirst = Run<Phase>;
  template <class Phase>
  static constexpr auto RunLast = Run<Phase>;

  static void Pair(const Context&, const kv::Pairing& pairing) { kv::PairPages<KvBlock>(pairing); }

  static void Copy(const Context&, const kv::CopyDescriptor& copy, int64_t, uint32_t*) {
    if (copy.width >= kLongRun) {
      return ForEachStep(copy, [&](const kv::Step& step) {
        memcpy(step.start[kv::kTarget], step.start[kv::kSource], copy.width);
      });
    }
    kv::WithTypes(copy, [&]<class Word, class Element>(Word, Element) {
      ForEachStep(copy, [&](const kv::Step& step) { copy.Run<Word, Element, Memory>(step); });
    });
  }

  static void Break(const Context&, const kv::Entries& entries) { kv::BreakAll<KvBlock>(entries); }
};

const kv::Ops<Kernels> registered;

}  // namespace
}  // namespace jx::cpu
