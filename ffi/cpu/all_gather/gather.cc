// `all_gather` on the CPU.
#include "cpu/all_gather/gather.h"

#include "core/all_gather/gather.h"
#include "core/all_gather/signature.h"

namespace jx::cpu {
namespace {

struct GatherBlock : Block {
  static void Discard(void*, int) {}
};

}  // namespace

void AllGather(const Buffer& shard, const Buffer& whole, const Context& context) {
  const auto gather = all_gather::Gather::Plan(shard, whole, context.peers, 1, 4 << 10, 256 << 10);
  all_gather::WithUnit(gather.unit_bytes, [&](auto unit) {
    all_gather::GatherPieces<GatherBlock, decltype(unit)>(gather, context.peers);
  });
}

namespace {

void Run(const Call& call, const Context& context) {
  AllGather(call[all_gather::in::x], call[all_gather::out::whole], context);
}

const Op<Context> gather(all_gather::kGather, Run);

}  // namespace
}  // namespace jx::cpu
