// Which build of jax_ext this is. Processes of two builds do not connect, and a compiled program
// runs only under the build that compiled it.
#pragma once

namespace jx {

// A hash of the native and Python sources, which CMakeLists.txt computes.
extern const char kBuild[];

}  // namespace jx
