// Rows of any dtype and stride as contiguous floats, and loops over them.
#pragma once

#include <omp.h>

#include <algorithm>
#include <memory>

#include "cpu/physics/half.h"
#include "physics/jobs.h"

namespace cassi::physics {

using simd::Vec;

constexpr int kLineBytes = 64, kLineFloats = kLineBytes / sizeof(float);

struct WholeVector {
  int first;
  CASSI_INLINE Vec load(const float* row) const { return simd::load(row + first); }
  CASSI_INLINE void store(float* row, Vec value) const { simd::store(row + first, value); }
};

struct LastVector {
  int first, count;
  CASSI_INLINE Vec load(const float* row) const { return simd::load_first(row + first, count); }
  CASSI_INLINE void store(float* row, Vec value) const { simd::store_first(row + first, value, count); }
};

// Calls `step` with each vector's place in a row of `count` floats.
template <typename Step>
CASSI_INLINE void each_vector(int count, Step step) {
  int first = 0;
#pragma GCC unroll 4
  for (; first + simd::kLanes <= count; first += simd::kLanes) step(WholeVector{first});
  if (first < count) step(LastVector{first, count - first});
}

// `count` elements from `start` on. They are converted into `buffer` unless they can be read where they are.
CASSI_INLINE const float* read(const View& view, int64_t sample, int band, Pixel start, int shift, int count,
                               float* buffer) {
  if (view.dtype != DType::kFloat32) {
    widen(view.dtype, view.at<uint16_t>(sample, band, start, shift), view.col_stride, count, buffer);
    return buffer;
  }
  const float* source = view.at(sample, band, start, shift);
  if (view.col_stride == 1) return source;
  if (view.col_stride == 0 && count > 0)
    std::fill_n(buffer, count, *source);
  else
    for (int col = 0; col < count; ++col) buffer[col] = source[col * view.col_stride];
  return buffer;
}

// The vector at `col` of a row of `length` floats. What lies outside the row is not touched, and reads as 0.
CASSI_INLINE Vec load_inside(const float* row, int col, int length) {
#if defined(__AVX512F__)
  const auto inside = _mm512_cmplt_epu32_mask((__m512i)(simd::lane_numbers() + col), _mm512_set1_epi32(length));
  return _mm512_maskz_loadu_ps(inside, row + col);
#elif defined(__AVX2__)
  const simd::IntVec cols = simd::lane_numbers() + col;
  return _mm256_maskload_ps(row + col, (__m256i)((cols >= 0) & (cols < length)));
#else
  Vec vector{};
  for (int lane = 0; lane < simd::kLanes; ++lane)
    if (col + lane >= 0 && col + lane < length) vector[lane] = row[col + lane];
  return vector;
#endif
}

// Into the second-level cache: the rows of different bands would evict each other from the first.
CASSI_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// Prefetches what `read` will be asked for in the next row.
CASSI_INLINE void prefetch_below(const View& view, int64_t sample, int band, Pixel start, int shift, int count) {
  if (view.col_stride != 1) return;
  const int size = view.dtype == DType::kFloat32 ? sizeof(float) : sizeof(uint16_t);
  const char* data = static_cast<const char*>(view.data);
  const char* row = data + (view.at<char>(sample, band, {start.row + 1, start.col}, shift) - data) * size;
#pragma GCC unroll 4
  for (int64_t byte = 0; byte < int64_t{count} * size; byte += kLineBytes) prefetch(row + byte);
}

// Such an output is better written past the cache, which saves reading it first.
inline bool exceeds_cache(const View& out) { return out.batch * out.bands * out.rows * out.cols > 1 << 20; }

// The same for a transpose of Φ, which has the cache to itself unless it reads a cube too.
inline bool transpose_exceeds_cache(const View& out, const View& cube, const View& base) {
  return out.batch * out.bands * out.rows * out.cols > (base || cube.bands > 1 ? 1 << 21 : 1 << 23);
}

// Writes `value(place)` for each vector of a row, past the cache.
template <typename Value>
CASSI_INLINE void stream(float* to, int count, Value value) {
#if defined(__AVX2__)
  const int head = std::min<int>(count, -reinterpret_cast<uintptr_t>(to) % kLineBytes / sizeof(float));
  const int end = count - (count - head) % kLineFloats;
  const auto store = [=](int first, int last) __attribute__((always_inline)) {
    for (int col = first; col < last; col += simd::kLanes) {
      const LastVector at{col, std::min(simd::kLanes, last - col)};
      at.store(to, value(at));
    }
  };
  // A line that two rows share cannot be streamed, and a store that waits for it holds up all the others.
  if (reinterpret_cast<uintptr_t>(to + 2 * count) % kLineBytes) prefetch(to + 2 * count);
  store(0, head);
  for (int col = head; col < end; col += simd::kLanes)
#if defined(__AVX512F__)
    _mm512_stream_ps(to + col, value(WholeVector{col}));
#else
    _mm256_stream_ps(to + col, value(WholeVector{col}));
#endif
  store(end, count);
#else
  each_vector(count, [=](auto at) { at.store(to, value(at)); });
#endif
}

// A row of a contiguous output. The floats written to `values` are in the output once this has gone out of scope.
class OutputRow {
 public:
  CASSI_INLINE OutputRow(const View& out, int64_t sample, int band, int row, bool streaming, float* buffer)
      : values(out.dtype == DType::kFloat32 && !streaming ? out.at(sample, band, {row, 0}) : buffer),
        dtype_(out.dtype),
        cols_(out.cols),
        floats_(out.at(sample, band, {row, 0})),
        halves_(out.at<uint16_t>(sample, band, {row, 0})) {}

  CASSI_INLINE ~OutputRow() {
    if (dtype_ != DType::kFloat32)
      narrow(dtype_, values, cols_, halves_);
    else if (values != floats_)
      stream(floats_, cols_, [from = values](auto at) { return at.load(from); });
  }

  float* const values;

 private:
  DType dtype_;
  int cols_;
  float* floats_;
  uint16_t* halves_;
};

// A thread's own rows, each at least a vector longer than the detector's.
struct Buffers {
  float* data;
  int64_t pitch;
  CASSI_INLINE float* operator[](int index) const { return data + index * pitch; }
};

// Calls `work(plane, row, buffers)` for every row of every plane. Each thread has its own copy of `work`.
// A thread takes the same rows of all `bands` planes of a sample, as in the kernels before and after, so that they
// stay in its core's cache.
template <typename Work>
void each_row(const Geometry& geometry, const Launch& launch, int64_t planes, int rows, int buffer_count, Work work,
              int bands = 1) {
  constexpr int64_t kElementsPerThread = 1 << 15;  // fewer do not repay waking a thread
  constexpr int64_t kFewestRows = 8;               // for each thread; fewer would be shared out too unevenly
  require(launch.device < 0, "expected CPU tensors");
  const int64_t tasks = planes * rows, elements = geometry.batch * geometry.bands * geometry.rows * geometry.cols;
  if (tasks == 0) return;
  const int threads = std::max<int64_t>(1, std::min({launch.context, tasks, elements / kElementsPerThread}));
  if (tasks < kFewestRows * threads * bands) bands = 1;
  const int64_t pitch = (geometry.cols / kLineFloats + 2) * kLineFloats;
  struct alignas(kLineBytes) Line {
    float values[kLineFloats];
  };
  const std::unique_ptr<Line[]> memory(new Line[threads * pitch * buffer_count / kLineFloats]);
  // A smaller team than torch's would make OpenMP stop threads and start them again, so the spare ones idle.
#pragma omp parallel num_threads(threads > 1 ? launch.context : 1) firstprivate(work)
  {
    const int team = std::min(threads, omp_get_num_threads()), thread = omp_get_thread_num();
    if (thread < team) {
      const Buffers buffers{reinterpret_cast<float*>(memory.get()) + thread * pitch * buffer_count, pitch};
      const int64_t first = tasks / bands * thread / team, end = tasks / bands * (thread + 1) / team;
      for (int64_t sample = first / rows; sample * rows < end; ++sample) {
        const int top = std::max<int64_t>(first - sample * rows, 0);
        const int bottom = std::min<int64_t>(end - sample * rows, rows);
        for (int64_t plane = sample * bands; plane < (sample + 1) * bands; ++plane)
          for (int row = top; row < bottom; ++row) work(plane, row, buffers);
      }
#if defined(__AVX2__)
      _mm_sfence();  // streamed stores are not ordered by the barrier
#endif
    }
  }
}

}  // namespace cassi::physics
