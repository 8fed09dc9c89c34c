// The buffers and settings of `all_gather`. core/signature.h explains the lines.
#pragma once

#include "core/signature.h"

namespace jx::all_gather {

inline const Signature kGather{"all_gather", kInGroup};

namespace in {
inline const Operand x{"x", {kGather, kAnyType, From(1)}};  // A row has an even number of bytes.
}

namespace out {
inline const Result whole{"whole", {kGather, Like(in::x), From(1)}};
}

namespace setting {
inline const Setting<int64_t> ranks{"ranks", kGather};
}

}  // namespace jx::all_gather
