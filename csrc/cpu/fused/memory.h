// Keeps page faults out of the kernels: they can cost more than the arithmetic.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>

#include "cpu/fused/work.h"

namespace cassi::fused {

constexpr size_t kHugePage = size_t{2} << 20;

// The calling thread's working memory, kept between calls. Its contents are arbitrary.
inline float* workspace(Index floats) {
  thread_local std::unique_ptr<void, decltype(&std::free)> block(nullptr, &std::free);
  thread_local size_t capacity = 0;
#if defined(__SANITIZE_ADDRESS__)
  constexpr size_t kUnit = sizeof(Vec);  // an exact block for every call, so that overruns show
  capacity = 0;
#else
  constexpr size_t kUnit = kHugePage;
#endif
  const size_t bytes = (floats * sizeof(float) + kUnit - 1) / kUnit * kUnit;
  if (bytes > capacity) {
    void* larger = std::aligned_alloc(kUnit, bytes);
    if (!larger) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
    madvise(larger, bytes, MADV_HUGEPAGE);
#endif
    block.reset(larger);
    capacity = bytes;
  }
  return static_cast<float*>(block.get());
}

}  // namespace cassi::fused
