// Keeps page faults out of the kernels: they can cost more than the arithmetic.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>

#include "cpu/fused/work.h"

namespace cassi::fused {

constexpr size_t kHugePage = size_t{2} << 20;

// Asks that the whole huge pages inside a block be mapped as such when they are first touched.
inline void prefer_huge_pages([[maybe_unused]] void* block, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  const uintptr_t start = reinterpret_cast<uintptr_t>(block);
  const uintptr_t begin = (start + kHugePage - 1) / kHugePage * kHugePage,
                  end = (start + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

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
    prefer_huge_pages(larger, bytes);
    block.reset(larger);
    capacity = bytes;
  }
  return static_cast<float*>(block.get());
}

}  // namespace cassi::fused
