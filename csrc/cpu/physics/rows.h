// Rows of any dtype and stride as contiguous floats, and loops over them.
#pragma once

#include <omp.h>

#include <algorithm>
#include <memory>

#include "cpu/physics/half.h"
#include "physics/jobs.h"

namespace cassi::physics {

using simd::Vec;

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

// A row of a contiguous output. The floats written to `values` are in the output once this has gone out of scope.
class OutputRow {
 public:
  CASSI_INLINE OutputRow(const View& out, int64_t sample, int band, int row, float* buffer)
      : values(out.dtype == DType::kFloat32 ? out.at(sample, band, {row, 0}) : buffer),
        out_(out),
        halves_(out.at<uint16_t>(sample, band, {row, 0})) {}

  CASSI_INLINE ~OutputRow() {
    if (out_.dtype != DType::kFloat32) narrow(out_.dtype, values, out_.cols, halves_);
  }

  float* const values;

 private:
  const View& out_;
  uint16_t* halves_;
};

// A thread's own rows, each as long as the detector's.
struct Buffers {
  float* data;
  int64_t pitch;
  CASSI_INLINE float* operator[](int index) const { return data + index * pitch; }
};

// Calls `work(task, buffers)` for each of `tasks`, with `rows` buffers.
template <typename Work>
void each_task(const Geometry& geometry, const Launch& launch, int64_t tasks, int rows, Work work) {
  constexpr int64_t kElementsPerThread = 1 << 15;  // fewer do not repay waking a thread
  constexpr int kLine = 64 / sizeof(float);
  require(launch.device < 0, "expected CPU tensors");
  const int64_t elements = geometry.batch * geometry.bands * geometry.rows * geometry.cols;
  const int threads = std::max<int64_t>(1, std::min({launch.context, tasks, elements / kElementsPerThread}));
  const int64_t pitch = (geometry.cols / kLine + 1) * kLine;
  struct alignas(64) Line {
    float values[kLine];
  };
  const std::unique_ptr<Line[]> memory(new Line[threads * rows * pitch / kLine]);
  // A smaller team than torch's would make OpenMP stop threads and start them again, so the spare ones idle.
#pragma omp parallel num_threads(threads > 1 ? launch.context : 1)
  {
    const int team = std::min(threads, omp_get_num_threads()), thread = omp_get_thread_num();
    if (thread < team) {
      const Buffers buffers{reinterpret_cast<float*>(memory.get()) + thread * rows * pitch, pitch};
      for (int64_t task = tasks * thread / team; task < tasks * (thread + 1) / team; ++task) work(task, buffers);
    }
  }
}

}  // namespace cassi::physics
