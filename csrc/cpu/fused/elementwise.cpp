// Moving rows in and out, and arithmetic on them.
#include "cpu/fused/elementwise.h"

#include "cpu/fused/lanes.h"

namespace cassi::fused {
namespace {

CASSI_INLINE void copy_floats(float* to, const float* from, Index count) {
  Index x = 0;
  for (; x + kLanes <= count; x += kLanes) {
    Vec vector = load(from + x);
    asm("" : "+r"(from));  // or the compiler calls memcpy, which is slow to start on such short rows
    store(to + x, vector);
  }
  if (x < count) store_first(to + x, load_first(from + x, count - x), count - x);
}

}  // namespace

void load_row(const Work& work, int y) {
  const Strided image = work.image;
  const Row out = work.out.at(y);
  const Index width = work.out.width;
  if (image.output == 1 && image.column > 1)  // channels-last
    return transpose_matrix<true>(out, {image.data + y * image.row, image.column}, width, work.out.channels);
  for (int c = 0, channels = work.out.channels; c < channels; ++c) {
    const float* from = image.data + c * image.output + y * image.row;
    if (width % kLanes) store(out[c] + width / kLanes * kLanes, Vec{});  // stale values may be slow denormals
    if (image.column == 1)
      copy_floats(out[c], from, width);
    else if (image.column == 0)
      for (Index x = 0; x < width; x += kLanes) store(out[c] + x, splat(*from));
    else
      for (Index x = 0; x < width; ++x) out[c][x] = from[x * image.column];
  }
}

void store_row(const Work& work, int y) {
  const Row in = work.a.at(y);
  const Strided image = work.image;
  const Index begin = work.owned_begin, count = work.owned_end - begin;
  for (int c = 0, channels = work.a.channels; c < channels; ++c)
    copy_floats(image.data + c * image.output + y * image.row + begin, in[c] + begin, count);
}

// The far ends of a tile's halo are cleared too. They come from a window that was cut off, so they may not even be
// finite, and Winograd's blocks would mix them into pixels that count.
void pad(const Work& work, int y, Index padding) {
  const Row row = work.out.at(y);
  const int halo = work.step->halo >> work.step->level, channels = work.out.channels;
  const Index begin = std::max(0, work.owned_begin - halo), end = std::min(work.out.width, work.owned_end + halo);
  const auto clear = [&](Index first, Index last) CASSI_LAMBDA {
    for (Index x = first; x < last; x += kLanes) {
      const IntVec inside = lanes_within(x, begin, end);
      if (x + kLanes <= begin || x >= end)
        for (int c = 0; c < channels; ++c) store(row[c] + x, Vec{});
      else
        for (int c = 0; c < channels; ++c) store(row[c] + x, keep_lanes(load(row[c] + x), inside));
    }
  };
  clear(-padding, begin);
  clear(end / kLanes * kLanes, whole_vectors(work.out.width) + padding);
}

void fill(const Work& work, int y) {
  const Row out = work.out.at(y);
  const Strided w = work.weight;
  for (int c = 0; c < work.out.channels; ++c) {
    const Vec value = splat(w.data ? w.data[c * w.output] / (work.step->mean ? work.pixels : 1) : 0);
    for (Index x = 0, width = work.out.width; x < width; x += kLanes) store(out[c] + x, value);
  }
}

void offset(const Work& work, int y) {
  const Row in = work.a.at(y), out = work.out.at(y);
  const Index width = work.out.width;
  Prefetcher lines(*work.prefetch, work.out.channels * vectors_in(width) / Prefetcher::kLightVectors);
  for (int c = 0; c < work.out.channels; ++c) {
    lines.request_for_light(vectors_in(width));
    const Vec term = splat(work.weight.data[c * work.weight.output] / (work.step->mean ? work.pixels : 1));
    for (Index x = 0; x < width; x += kLanes) store(out[c] + x, load(in[c] + x) + term);
  }
}

void copy(const Work& work, int y) {
  const Row in = work.a.at(y), out = work.out.at(y);
  for (int c = 0; c < work.out.channels; ++c) copy_floats(out[c], in[c], whole_vectors(work.out.width));
}

void add(const Work& work, int y) {
  map_row(work, y, [](Vec a, Vec b) { return a + b; });
}

void multiply(const Work& work, int y) {
  map_row(work, y, [](Vec a, Vec b) { return a * b; });
}

void divide(const Work& work, int y) {
  map_row(work, y, [](Vec a, Vec b) { return a / b; });
}

void plus(const Work& work, int y) {
  map_row(work, y, [term = work.step->factor](Vec a) { return a + term; });
}

void times(const Work& work, int y) {
  map_row(work, y, [factor = work.step->factor](Vec a) { return a * factor; });
}

void reciprocal(const Work& work, int y) {
  map_row(work, y, [](Vec a) { return 1 / a; });
}

void square_root(const Work& work, int y) {
  map_row(work, y, [](Vec a) { return sqrt(a); });
}

void rsqrt(const Work& work, int y) {
  map_row(work, y, [](Vec a) { return 1 / sqrt(a); });
}

void rsqrt_backward(const Work& work, int y) {
  map_row(work, y, [](Vec result, Vec gradient) { return -0.5f * gradient * result * result * result; });
}

void channel_sum(const Work& work, int y) {
  const Row a = work.a.at(y), out = work.out.at(y);
  for (Index x = 0; x < work.out.width; x += kLanes)
    store(out[0] + x, sum_over(work.a.channels, [&](int c) { return load(a[c] + x); }));
}

void channel_dot(const Work& work, int y) {
  const Row a = work.a.at(y), b = work.b.at(y), out = work.out.at(y);
  for (Index x = 0; x < work.out.width; x += kLanes)
    store(out[0] + x, sum_over(work.a.channels, [&](int c) { return load(a[c] + x) * load(b[c] + x); }));
}

void scale_border(const Work& work, int y) {
  const Row out = work.out.at(y);
  const float factor = work.step->factor;
  if (y == 0 || y == work.out.height - 1)
    times(work, y);
  else if (out.data != work.a.at(y).data)
    copy(work, y);
  const int last = work.out.width - 1;
  for (int c = 0; c < work.out.channels; ++c) {
    if (work.at_left) out[c][0] *= factor;
    if (work.at_right && last > 0) out[c][last] *= factor;
  }
}

}  // namespace cassi::fused
