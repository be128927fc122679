// Only a piece of one row of the cube exists at a time, in the first-level cache.
#include "cpu/low_rank.h"

#include <omp.h>

#include "cpu/fused/memory.h"
#include "cpu/fused/product.h"
#include "cpu/solvers.h"

namespace cassi {

using namespace fused;

void measure_factors(const Tensor& spectra, const Tensor& images, const Tensor& mask, const Tensor& out, int step,
                     int threads) {
  for (const Tensor* tensor : {&spectra, &images, &mask, &out}) {
    require_cpu_float32(*tensor);
    const int last = tensor->dims - 1;
    require(last == (tensor == &images ? 3 : 2) && tensor->size[0] == out.size[0], "expected batches of one size");
    require(tensor == &spectra || tensor->size[last] == 1 || tensor->stride[last] == 1, "expected contiguous rows");
  }
  const Index rank = spectra.size[1], bands = spectra.size[2], height = images.size[2], width = images.size[3];
  require(images.size[1] == rank && mask.size[1] == height && mask.size[2] == width && out.size[1] == height &&
              out.size[2] == width + step * (bands - 1) && step > 0 && bands > 0 && threads > 0,
          "expected factors, a mask and a frame that fit each other");

  // Each band's piece has a vector of zeros on either side, so that whole vectors can be read from it at any shift.
  constexpr Index kPiece = 128, kPitch = kPiece + kLanes;
  const Index frame_floats = whole_vectors(out.size[2]) + kPitch + kLanes;
  const Index per_thread = (rank + bands) * kPitch + kLanes + frame_floats;
  float* const memory = workspace(threads * per_thread);
  const auto at = [](const Tensor& tensor, Index first, Index second) {
    return static_cast<float*>(tensor.data) + first * tensor.stride[0] + second * tensor.stride[1];
  };
#pragma omp parallel num_threads(threads)
  {
    const Row masked{memory + omp_get_thread_num() * per_thread, kPitch}, cube{masked[rank] + kLanes, kPitch};
    float* const frame = cube[bands];
    std::fill_n(masked[rank], bands * kPitch + kLanes, 0.f);
    PrefetchList nothing;
    Product p;
    p.outputs = bands, p.inputs = rank, p.prefetch = &nothing;
    p.in[0] = masked.data, p.in_pitch = kPitch, p.out = cube;
#pragma omp for schedule(static) collapse(2) nowait
    for (Index sample = 0; sample < out.size[0]; ++sample)
      for (Index y = 0; y < height; ++y) {
        p.weight = {at(spectra, sample, 0), spectra.stride[2], spectra.stride[1]};
        std::fill_n(frame, frame_floats, 0.f);
        for (Index left = 0; left < width; left += kPiece) {
          const Index count = std::min(kPiece, width - left);
          for (Index k = 0; k < rank; ++k) {
            const float *image = at(images, sample, k) + y * images.stride[2] + left,
                        *open = at(mask, sample, y) + left;
            for (Index x = 0; x < count; x += kLanes) {
              const int lanes = std::min<Index>(kLanes, count - x);
              __builtin_prefetch(image + x + images.stride[2], 0, 2);
              store(masked[k] + x, load_first(image + x, lanes) * load_first(open + x, lanes));
            }
          }
          p.vectors = vectors_in(count);
          multiply_matrices(p);
          for (Index band = 0; band < bands; ++band) {
            const Index shift = band * step % kLanes, end = whole_vectors(count);
            float* const to = frame + left + band * step - shift;
            store(cube[band] + end, Vec{});
            for (Index x = 0; x <= end; x += kLanes) store(to + x, load(to + x) + load(cube[band] + x - shift));
          }
        }
        std::copy_n(frame, out.size[2], at(out, sample, y));
      }
  }
}

}  // namespace cassi
