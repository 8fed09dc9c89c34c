#include "core/build.h"

namespace jx {

const char kBuild[] = JAX_EXT_BUILD;

}  // namespace jx
