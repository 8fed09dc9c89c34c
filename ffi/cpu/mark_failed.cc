// `mark_failed` on the CPU: sets every bit of its arrays if the workspace has failed.
#include <algorithm>

#include "core/failure/has_failed.h"
#include "core/failure/signature.h"
#include "cpu/block.h"

namespace jx::cpu {
namespace {

void Run(const Call& call, const Context& context) {
  const auto member = Member::Find(call[failure::setting::workspace], context.device.ordinal());
  if (!member || !failure::HasFailed<Block>(member->view()->peers)) return;
  for (const Buffer& buffer : call.List(failure::out::marked)) {
    std::fill_n(buffer.data, buffer.nbytes(), std::byte{0xff});
  }
}

const Op<Context> mark_failed(failure::op::kMark, Run);

}  // namespace
}  // namespace jx::cpu
