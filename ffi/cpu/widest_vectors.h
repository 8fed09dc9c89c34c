// Compiles a function, with all that it calls, once for AVX2 and once for any processor.
#pragma once

// The loader picks an instance before the thread sanitizer has started.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define JX_WIDEST_VECTORS [[gnu::flatten, gnu::target_clones("avx2", "default")]]
#else
#define JX_WIDEST_VECTORS [[gnu::flatten]]
#endif
