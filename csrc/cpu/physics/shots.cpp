// The GAP projection onto several shots on the CPU, one detector row at a time. It computes in float32, and again in
// float64 at the vectors whose blocks are singular or nearly so, as at the detector's ends.
#include "cpu/physics/rows.h"
#include "physics/block.h"

namespace cassi::physics {
namespace {

constexpr int kHalf = simd::kLanes / 2;
using HalfVec = float __attribute__((vector_size(kHalf * sizeof(float))));
using Doubles = double __attribute__((vector_size(kHalf * sizeof(double))));

// The vector itself, or its first half as doubles.
template <typename T>
CASSI_INLINE T as(Vec vector) {
  if constexpr (std::is_same_v<T, Vec>) {
    return vector;
  } else {
    HalfVec low;
    std::memcpy(&low, &vector, sizeof low);
#if defined(__AVX512F__)
    return _mm512_maskz_cvtps_pd(0xff, low);
#elif defined(__AVX2__)
    return _mm256_cvtps_pd(low);
#else
    return __builtin_convertvector(low, Doubles);
#endif
  }
}

// The second half is 0.
CASSI_INLINE Vec narrowed(Doubles values) {
  const HalfVec low = __builtin_convertvector(values, HalfVec);
#if defined(__AVX512F__)
  return _mm512_maskz_insertf32x8(0xffff, Vec{}, low, 0);
#else
  Vec vector{};
  std::memcpy(&vector, &low, sizeof low);
  return vector;
#endif
}

CASSI_INLINE bool any(simd::IntVec lanes) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)lanes, (__m512i)lanes);
#else
  return simd::sum(__builtin_convertvector(lanes, Vec)) != 0;
#endif
}

template <int Shots>
class RowProjector {
 public:
  RowProjector(const ProjectShots& job, const Offset* offsets)
      : job_(job),
        offsets_(offsets),
        streaming_(exceeds_cache(job.out)),
        rays_(job.geometry.bands),
        exact_steps_(size_t{kRoom} * (job.geometry.cols + simd::kLanes)) {}

  static int buffer_count(const ProjectShots& job) { return 1 + job.shots + (1 + job.shots) * job.geometry.bands; }

  void operator()(int64_t sample, int row, Buffers buffers) {
    sample_ = sample, row_ = row, buffers_ = buffers;
    read_rays();
    doubtful_.clear(), cancelling_.clear();
    const int cols = job_.geometry.cols, ramp = job_.geometry.vertical ? 0 : cols - job_.geometry.scene_length;
    int col = 0;
    // If floats have failed all the way to where every band falls, the masks are too much alike to go on trying.
    for (; col < cols && (col <= ramp || static_cast<int>(doubtful_.size()) * simd::kLanes < col);
         col += kVectors * simd::kLanes)
      solve_in_floats(col);
    for (; col < cols; col += simd::kLanes) doubtful_.push_back(col);
    for (const int first : doubtful_) solve_in_doubles(first);
    for (int band = 0; band < job_.geometry.bands; ++band) write(band);
  }

 private:
  static constexpr int kRoom = Block<Vec, Shots>::kRoom, kTile = std::min(kRoom, 4);
  // Where the shots' steps outweigh the frames by more than this, they cancel each other.
  static constexpr float kCancelling = 16;
  // As many vectors' sums as stay in registers.
  static constexpr int kVectors =
      std::clamp((simd::kRegisters - kTile) / (kRoom == kTile ? kTile * (kTile + 3) / 2 : 16), 1, 4);

  // What one band brings to the detector row: `lit.count` values of the cube and of each mask.
  struct Ray {
    const float *cube, *masks[kRoom];
    Span lit;
  };

  CASSI_INLINE int shots() const { return Shots ? Shots : job_.shots; }
  CASSI_INLINE float* steps(int shot) const { return buffers_[1 + shot]; }
  CASSI_INLINE double* exact_steps(int shot) { return &exact_steps_[shot * (exact_steps_.size() / kRoom)]; }
  CASSI_INLINE const float* measured(int shot) const { return job_.image.at(sample_, shot, {row_, 0}); }
  CASSI_INLINE float* dual(int shot) const { return job_.dual.at(sample_, shot, {row_, 0}); }

  void read_rays() {
    const int bands = job_.geometry.bands;
    for (int band = 0; band < bands; ++band) rays_[band].lit = job_.geometry.lit_span(row_, offsets_[band].whole);
    // The view is a copy, which no store can change, so its address arithmetic leaves the loop.
    const auto read_all = [=, rays = rays_.data(), sample = sample_, row = row_](const View view, int number,
                                                                                 auto keep) {
      const Buffers own{buffers_[1 + shots() + number * bands], buffers_.pitch};
      for (int band = 0; band < bands; ++band)
        if (const Span lit = rays[band].lit; lit.count)
          keep(rays[band], read(view, sample, band, {row, lit.first}, offsets_[band].whole, lit.count, own[band]));
    };
    read_all(job_.cube, 0, [](Ray& ray, const float* values) { ray.cube = values; });
    for (int shot = 0; shot < shots(); ++shot)
      read_all(job_.masks[shot], 1 + shot, [=](Ray& ray, const float* values) { ray.masks[shot] = values; });
    for (int spare = shots(); spare % kTile; ++spare)  // the last tile's other sums are not used
      for (Ray& ray : rays_) ray.masks[spare] = ray.cube;
  }

  // The blocks of `Count` vectors from the column `first` on. The sums of many shots do not fit into the registers, so
  // the bands go by once for each tile.
  template <typename T, int Count>
  CASSI_INLINE void sum_up(Block<T, Shots> (&blocks)[Count], int first) const {
    for (auto& block : blocks) block.count = shots();
    for (int top = 0; top < shots(); top += kTile) {
      sum_tile<T, Count, true>(blocks, top, top, first);
      if constexpr (kRoom > kTile)
        for (int left = 0; left < top; left += kTile) sum_tile<T, Count, false>(blocks, top, left, first);
    }
  }

  // A tile on the diagonal has Φv as well.
  template <typename T, int Count, bool Diagonal>
  __attribute__((noinline)) void sum_tile(Block<T, Shots>* blocks, int top, int left, int first) const {
    constexpr int kWidth = std::is_same_v<T, Vec> ? simd::kLanes : kHalf;
    const int64_t ahead = top == 0 && job_.cube.dtype == DType::kFloat32 ? job_.cube.row_stride : 0;
    T sums[Count][kTile][kTile] = {}, light[Count][kTile] = {};
    for (const Ray& ray : rays_) {
      const int start = first - ray.lit.first, length = ray.lit.count;
      const auto add = [&](auto load) __attribute__((always_inline)) {
        CASSI_UNROLL
        for (int k = 0; k < Count; ++k) {
          const int col = start + k * kWidth;
          if (Diagonal && k * kWidth % kLineFloats == 0) prefetch(ray.cube + col + ahead);
          const T value = Diagonal ? as<T>(load(ray.cube, col)) : T{};
          T weights[kTile];
          CASSI_UNROLL
          for (int t = 0; t < kTile; ++t) weights[t] = as<T>(load(ray.masks[left + t], col));
          CASSI_UNROLL
          for (int s = 0; s < kTile; ++s) {
            const T weight = Diagonal ? weights[s] : as<T>(load(ray.masks[top + s], col));
            if (Diagonal) light[k][s] += weight * value;
            CASSI_UNROLL
            for (int t = 0; t < (Diagonal ? s + 1 : kTile); ++t) sums[k][s][t] += weight * weights[t];
          }
        }
      };
      if (start >= 0 && start + (Count - 1) * kWidth + simd::kLanes <= length)
        add([](const float* row, int col) { return simd::load(row + col); });
      else if (start + Count * kWidth > 0 && start < length && length)
        add([=](const float* row, int col) { return load_inside(row, col, length); });
    }
    CASSI_UNROLL
    for (int k = 0; k < Count; ++k) {
      CASSI_UNROLL
      for (int s = 0; s < kTile; ++s) {
        if (Diagonal) blocks[k].values[top + s] = light[k][s];
        CASSI_UNROLL
        for (int t = 0; t < (Diagonal ? s + 1 : kTile); ++t) blocks[k].lower[top + s][left + t] = sums[k][s][t];
      }
    }
  }

  void solve_in_floats(int first) {
    // The shots' rows are needed only after the sums, but then all at once.
    for (int shot = 0; shot < shots(); ++shot)
      for (int col = first; col < first + kVectors * simd::kLanes; col += kLineFloats) {
        if (job_.image) prefetch(measured(shot) + col + kLineFloats);
        prefetch(dual(shot) + col + kLineFloats);
      }
    Block<Vec, Shots> blocks[kVectors];
    sum_up(blocks, first);
    for (int k = 0; k < kVectors; ++k) {
      const int col = first + k * simd::kLanes;
      const LastVector at{col, std::min(simd::kLanes, job_.geometry.cols - col)};
      if (at.count <= 0) continue;
      auto& block = blocks[k];
      if (job_.image) block.each([&](int shot) { block.values[shot] = at.load(measured(shot)) - block.values[shot]; });
      if (any(block.solve_if_regular(job_.penalty.of(sample_)))) doubtful_.push_back(col);
      block.each([&](int shot) { keep(shot, at, block.values[shot]); });
    }
  }

  // Two half vectors at once, since each has to wait for its divisions.
  __attribute__((noinline)) void solve_in_doubles(int first) {
    constexpr int kTogether = kRoom == kTile ? 2 : 1;
    for (int col = first; col < std::min(first + simd::kLanes, job_.geometry.cols); col += kTogether * kHalf) {
      Block<Doubles, Shots> blocks[kTogether];
      sum_up(blocks, col);
      for (int k = 0; k < kTogether; ++k)
        if (const int count = job_.geometry.cols - col - k * kHalf; count > 0)
          finish(blocks[k], LastVector{col + k * kHalf, std::min(kHalf, count)});
    }
  }

  CASSI_INLINE void finish(Block<Doubles, Shots>& block, LastVector at) {
    Doubles diagonal[kRoom], size{};
    block.each([&](int shot) {
      const Doubles given = job_.image ? as<Doubles>(at.load(measured(shot))) : Doubles{}, light = block.values[shot];
      diagonal[shot] = block.lower[shot][shot];
      size += given * given + light * light;
      if (job_.image) block.values[shot] = given - light;
    });
    block.solve_least_squares(job_.penalty.of(sample_), [](Doubles excess) { return any(narrowed(excess) > 0); });
    Doubles pull{};
    block.each([&](int shot) {
      const Doubles value = block.values[shot], step = job_.image ? value : -value;
      keep(shot, at, narrowed(value));
      std::memcpy(exact_steps(shot) + at.first, &step, sizeof step);
      pull += diagonal[shot] * value * (diagonal[shot] * value);
    });
    if (any(narrowed(pull / size) > kCancelling * kCancelling)) cancelling_.push_back(at.first);
  }

  CASSI_INLINE void keep(int shot, LastVector at, Vec value) {
    at.store(dual(shot), value);
    at.store(steps(shot), job_.image ? value : -value);
  }

  __attribute__((noinline)) void write(int band) {
    const Ray ray = rays_[band];
    if (!ray.lit.count) return;
    const int shift = offsets_[band].whole, first = ray.lit.first, count = shots();
    const Pixel start{row_, first};
    if (job_.cube.dtype != DType::kFloat32) prefetch_below(job_.cube, sample_, band, start, shift, ray.lit.count);
    for (int shot = 0; shot < count; ++shot)
      if (job_.masks[shot].band_stride) prefetch_below(job_.masks[shot], sample_, band, start, shift, ray.lit.count);
    const auto corrected = [ray, count, own = Buffers{steps(0) + first, buffers_.pitch}](auto at) {
      Vec sum = at.load(ray.cube);
#pragma GCC unroll 8
      for (int shot = 0; shot < count; ++shot) sum += at.load(ray.masks[shot]) * at.load(own[shot]);
      return sum;
    };
    if (streaming_ && cancelling_.empty() && job_.out.dtype == DType::kFloat32)
      return stream(job_.out.at(sample_, band, start, shift), ray.lit.count, corrected);

    const OutputRow out(job_.out, sample_, band, job_.geometry.moved(start, -shift).row, streaming_, buffers_[0]);
    each_vector(ray.lit.count, [=, to = out.values](auto at) { at.store(to, corrected(at)); });
    for (const int col : cancelling_) {
      const Range range = Range{col, col + kHalf}.within(first, first + ray.lit.count);
      if (range.end <= range.first) continue;
      const LastVector at{range.first - first, range.end - range.first};
      Doubles sum = as<Doubles>(at.load(ray.cube)), step;
      for (int shot = 0; shot < count; ++shot) {
        std::memcpy(&step, exact_steps(shot) + range.first, sizeof step);
        sum += as<Doubles>(at.load(ray.masks[shot])) * step;
      }
      at.store(out.values, narrowed(sum));
    }
  }

  const ProjectShots job_;
  const Offset* offsets_;
  bool streaming_;
  std::vector<Ray> rays_;
  std::vector<double> exact_steps_;
  // The first columns of the vectors that need float64, and of the half vectors that need it for their results too.
  std::vector<int> doubtful_, cancelling_;
  int64_t sample_ = 0;
  int row_ = 0;
  Buffers buffers_{};
};

}  // namespace

void run(const ProjectShots& job, const Launch& launch) {
  with_shots<8>(job.shots, [&](auto shots) {
    using Projector = RowProjector<shots()>;
    each_row(job.geometry, launch, job.geometry.batch, job.geometry.rows, Projector::buffer_count(job),
             Projector(job, launch.offsets.data()));
  });
}

}  // namespace cassi::physics
