// The adjoint, shearing, rolling and mask gradients on the CPU, one output row at a time.
#include "cpu/physics/rows.h"

namespace cassi::physics {
namespace {

// A row of Sᵀimage, whose first tap is at `start`.
CASSI_INLINE const float* gather(const Spread& job, const View& image, int64_t sample, Offset offset, Pixel start,
                                 int count, float* buffer, float* spare) {
  const float* near = read(image, sample, 0, start, 0, count, buffer);
  if (offset.taps() == 1) return near;
  const float* far = read(image, sample, 0, job.geometry.moved(start, 1), 0, count, spare);
  const float near_weight = offset.weight(0, job.power), far_weight = offset.weight(1, job.power);
  each_vector(count, [=](auto at) { at.store(buffer, near_weight * at.load(near) + far_weight * at.load(far)); });
  return buffer;
}

// Adds one band of one sample to a row of the output.
CASSI_INLINE void add_spread(const Spread& job, int64_t sample, int band, Offset offset, int out_row, float* out,
                             Buffers buffers) {
  const Pixel origin = job.geometry.moved({out_row, 0}, job.out.lead(offset.whole));
  const Span lit = job.geometry.lit_span(origin.row, offset.whole);
  if (!lit.count) return;
  const Pixel start{origin.row, lit.first};
  const bool reduces = job.out.bands == 1 || job.out.batch != job.geometry.batch;  // and so hops between planes
  const auto row_of = [&](const View& view, float* buffer) {
    prefetch_below(view, sample, band, start, offset.whole, reduces ? lit.count : 0);
    return read(view, sample, band, start, offset.whole, lit.count, buffer);
  };
  float* sum = out + lit.first - origin.col;
  const float* cube = row_of(job.cube, buffers[1]);
  if (!job.image) return each_vector(lit.count, [=](auto at) { at.store(sum, at.load(sum) + at.load(cube)); });

  const float* image = gather(job, job.image, sample, offset, start, lit.count, buffers[2], buffers[3]);
  each_vector(lit.count, [=](auto at) { at.store(sum, at.load(sum) + at.load(cube) * at.load(image)); });
  if (!job.other_image) return;

  const float* other_image = gather(job, job.other_image, sample, offset, start, lit.count, buffers[4], buffers[3]);
  const float* other_cube = row_of(job.other_cube, buffers[1]);
  const float* mask = job.mask ? row_of(job.mask, buffers[3]) : nullptr;
  each_vector(lit.count, [=](auto at) {
    const Vec factor = mask ? at.load(other_cube) + 2 * at.load(mask) * at.load(image) : at.load(other_cube);
    at.store(sum, at.load(sum) - factor * at.load(other_image));
  });
}

}  // namespace

void run(const Spread& job, const Launch& launch) {
  const Geometry& geometry = job.geometry;
  const View& out = job.out;
  const int64_t samples = out.batch == 1 ? geometry.batch : 1;  // that add up in one plane of the output
  const int bands = out.bands == 1 ? geometry.bands : 1;
  const bool streaming = transpose_exceeds_cache(out, job.cube, job.base);
  const auto spread = [&](int64_t plane, int row, Buffers buffers) {
    const int64_t out_sample = plane / out.bands;
    const int out_band = plane % out.bands;
    const OutputRow sum(out, out_sample, out_band, row, streaming, buffers[0]);
    if (job.base)
      std::copy_n(read(job.base, out_sample, out_band, {row, 0}, 0, out.cols, buffers[1]), out.cols, sum.values);
    else
      std::fill_n(sum.values, out.cols, 0.0f);
    for (int64_t sample = out_sample; sample < out_sample + samples; ++sample)
      for (int band = out_band; band < out_band + bands; ++band)
        add_spread(job, sample, band, launch.offsets[band], row, sum.values, buffers);
  };
  each_row(geometry, launch, out.batch * out.bands, out.rows, 5, spread, out.bands);
}

void run(const Roll& job, const Launch& launch) {
  const Geometry& geometry = job.geometry;
  const bool streaming = exceeds_cache(job.out);
  each_row(geometry, launch, geometry.batch * geometry.bands, geometry.rows, 2,
           [&](int64_t plane, int row, Buffers buffers) {
             const int64_t sample = plane / geometry.bands;
             const int band = plane % geometry.bands, cols = geometry.cols;
             const Pixel source = geometry.rolled_from({row, 0}, launch.offsets[band].whole);
             const float* in = read(job.cube, sample, band, {source.row, 0}, 0, cols, buffers[1]);
             const OutputRow out(job.out, sample, band, row, streaming, buffers[0]);
             const auto copy = [](float* to, const float* from, int count) {
               each_vector(count, [=](auto at) { at.store(to, at.load(from)); });
             };
             copy(out.values, in + source.col, cols - source.col);
             copy(out.values + cols - source.col, in, source.col);
           });
}

}  // namespace cassi::physics
