// The kernel that moves KV bytes. It never waits, and its time follows the pieces that are listed.
#include "cuda/kv/copy.h"

namespace jx::cuda {
namespace {

constexpr unsigned kThreads = 256;

// On each multiprocessor. Transposing takes more registers.
template <class Word, class Element>
constexpr unsigned kResidentBlocks = sizeof(Word) == sizeof(Element) ? 4 : 3;

struct Memory {
  template <class Word>
  static JX_DEVICE Word Read(const std::byte* from) {
    __builtin_assume(__isGlobal(from));
    return *reinterpret_cast<const Word*>(from);
  }
  template <class Word>
  static JX_DEVICE void Write(std::byte* to, const Word& word) {
    __builtin_assume(__isGlobal(to));
    *reinterpret_cast<Word*>(to) = word;
  }
};

}  // namespace

template <class Word, class Element>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Word, Element>)
    KvCopy(const __grid_constant__ kv::Move move, kv::Divisor steps) {
  const uint32_t pieces = move.work->count;
  uint32_t piece = blockIdx.x * kThreads + threadIdx.x, piece_stride = gridDim.x * kThreads;
  uint32_t index = steps.Remainder(piece);
  const uint32_t index_stride = steps.Remainder(piece_stride);
  while (piece < pieces) {
    move.Copy<Word, Element, Memory>(move.Find(move.work->pieces()[piece], index));
    piece += piece_stride;
    index += index_stride;
    if (index >= move.steps) {
      index -= move.steps;
      piece++;
    }
  }
}

void LaunchCopy(const Context& context, const kv::Move& move, int64_t max_pieces) {
  kv::WithTypes(move, [&]<class Word, class Element>(Word, Element) {
    const int64_t resident = kResidentBlocks<Word, Element> * context.device.multiprocessors();
    const unsigned blocks = Min(CeilDiv(max_pieces * move.steps, kThreads), resident);
    Launch<KvCopy<Word, Element>>(context, {blocks, kThreads}, move, kv::Divisor::Of(move.steps));
  });
}

}  // namespace jx::cuda
