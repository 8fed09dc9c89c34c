// The op that marks a failed step's integer results. core/signature.h explains the lines.
#pragma once

#include "core/signature.h"

namespace jx::failure {

namespace op {
// It is local, since it only reads this rank's state and waits for no peer.
inline const Signature kMark{"mark_failed", kLocal};
}  // namespace op

namespace in {
inline const Operand values{"values", {op::kMark, kAnyType, From(0), kList}};
}  // namespace in

namespace out {
inline const Result marked{"marked", {op::kMark, Like(in::values), From(0), kList | kInPlace}};
}  // namespace out

namespace setting {
inline const Setting<int64_t> workspace{"workspace", op::kMark};  // Its group's key.
}  // namespace setting

}  // namespace jx::failure
