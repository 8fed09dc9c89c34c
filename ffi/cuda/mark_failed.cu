// `mark_failed` on CUDA: sets every bit of its arrays if the workspace has failed.
#include "core/failure/has_failed.h"
#include "core/failure/signature.h"
#include "cuda/block.cuh"
#include "cuda/launch.h"

namespace jx::cuda {

struct MarkedArrays {
  static constexpr int kMost = 32;
  std::byte* data[kMost];
  size_t nbytes[kMost];
  int count;
};

// One block is enough, since a healthy step writes nothing.
__global__ void MarkFailed(const __grid_constant__ Peers peers,
                           const __grid_constant__ MarkedArrays arrays) {
  if (!peers.control || Block::All(!failure::HasFailed<Block>(peers))) return;
  for (int array = 0; array < arrays.count; array++) {
    for (size_t i = Block::Thread(); i < arrays.nbytes[array]; i += Block::Threads()) {
      arrays.data[array][i] = std::byte{0xff};
    }
  }
}

namespace {

// It launches after the group has closed too, so that XLA can update a graph that holds it.
void Run(const Call& call, const Context& context) {
  const auto member = Member::Find(call[failure::setting::workspace], context.device.ordinal());
  const Peers peers = member ? member->view()->peers : Peers{};
  const std::span<const Buffer> buffers = call.List(failure::out::marked);
  for (size_t next = 0; next < buffers.size();) {
    MarkedArrays arrays{};
    for (; next < buffers.size() && arrays.count < MarkedArrays::kMost; next++, arrays.count++) {
      arrays.data[arrays.count] = buffers[next].data;
      arrays.nbytes[arrays.count] = buffers[next].nbytes();
    }
    Launch<MarkFailed>(context, {1, 128}, peers, arrays);
  }
}

const Op<Context> mark_failed(failure::op::kMark, Run);

}  // namespace
}  // namespace jx::cuda
