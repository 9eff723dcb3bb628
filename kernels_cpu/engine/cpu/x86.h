// The x86 intrinsics, or SIMDe's portable ones when a level is checked on a CPU that lacks it.
#pragma once

#ifdef EDGE_EMULATED
#include EDGE_EMULATED
#else
#include <immintrin.h>
#endif

#include "common.h"

namespace edge {
namespace {

EDGE_INLINE void prefetch(const void* address, size_t ahead) {
    _mm_prefetch(reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(address) + ahead), _MM_HINT_T0);
}

// Stops the compiler from regrouping a chain of integer sums, which would spill the tile.
template <class Vector>
EDGE_INLINE void keep_in_register([[maybe_unused]] Vector& value) {
#if (defined(__GNUC__) || defined(__clang__)) && !defined(EDGE_EMULATED)
    asm volatile("" : "+v"(value));
#endif
}

}  // namespace
}  // namespace edge
