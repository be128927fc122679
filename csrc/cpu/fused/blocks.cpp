// Dense 3 × 3 convolutions and their weights' gradients in blocks of 4 × 4 pixels, by Winograd's method. A block costs
// 36 multiply-adds for each pair of channels rather than 144. The steps work at every fourth row, and do four rows.
#include "cpu/fused/kinds.h"
#include "cpu/fused/lanes.h"
#include "cpu/fused/product.h"
#include "cpu/fused/winograd.h"

namespace cassi::fused {
namespace {

using namespace winograd;

constexpr int kPlanes = kPoints * kPoints;
constexpr Index kSpan = kResults * kLanes;  // pixels under one vector of blocks
// Vectors of blocks that a weight's gradient takes at a time. Fewer would spend too long on adding to the running sums,
// and more would push the rings out of the cache.
constexpr int kGradientVectors = 2;

// One matrix for each pair of points. An odd number of vectors apart, they spread over the cache's sets.
struct Planes {
  float* data;
  Index pitch, size;

  Planes(float* data, Index rows, Index columns)
      : data(data), pitch(whole_vectors(columns)), size(floats(rows, columns) / kPlanes) {}

  static Index floats(Index rows, Index columns) { return kPlanes * (rows * vectors_in(columns) | 1) * kLanes; }

  float* operator[](Index plane) const { return data + plane * size; }

  // Planes are numbered by the point along the rows, then by that along the columns.
  CASSI_INLINE Line<kPoints> get(Index across, Index at) const {
    Line<kPoints> line;
    CASSI_UNROLL
    for (int down = 0; down < kPoints; ++down) line[down] = load((*this)[across * kPoints + down] + at);
    return line;
  }

  CASSI_INLINE void put(Index across, Index at, const Line<kPoints>& line) const {
    CASSI_UNROLL
    for (int down = 0; down < kPoints; ++down) store((*this)[across * kPoints + down] + at, line[down]);
  }
};

// For some vectors of blocks: the transformed input has a block to a lane, and the transformed result a channel.
struct BlockPlanes {
  Planes pixels, results;

  BlockPlanes(float* data, Index inputs, Index outputs, int vectors)
      : pixels(data, inputs, vectors * kLanes), results(pixels[kPlanes], vectors * kLanes, outputs) {}

  static Index floats(Index inputs, Index outputs, int vectors) {
    return Planes::floats(inputs, vectors * kLanes) + Planes::floats(vectors * kLanes, outputs);
  }
};

Product plane_by_plane(Planes weight, Planes in, Planes out, const Work& work) {
  Product p;
  p.groups = kPlanes, p.vectors = in.pitch / kLanes;
  p.weight.data = weight.data, p.weight_group = weight.size;
  p.in[0] = in.data, p.in_pitch = in.pitch, p.in_group = in.size;
  p.out = {out.data, out.pitch}, p.out_group = out.size;
  p.prefetch = work.prefetch;
  return p;
}

void transform_weights(Planes to, Strided w, int inputs, int outputs) {
  for (int i = 0; i < inputs; ++i)
    for (int first = 0; first < outputs; first += kLanes) {
      float taps[kTaps][kTaps][kLanes] = {};
      for (int lane = 0; lane < std::min(kLanes, outputs - first); ++lane)
        for (int r = 0; r < kTaps; ++r)
          for (int j = 0; j < kTaps; ++j)
            taps[r][j][lane] = w.data[(first + lane) * w.output + i * w.input + r * w.row + j * w.column];
      along_both_axes<kTaps, kPoints, from_taps>(
          [&](int r) CASSI_LAMBDA { return Line<kTaps>{load(taps[r][0]), load(taps[r][1]), load(taps[r][2])}; },
          [&](int across, const Line<kPoints>& line) CASSI_LAMBDA { to.put(across, i * to.pitch + first, line); });
    }
}

// The 6 × 6 pixels around each block, a block to a lane. Rows that the task never makes would spoil the whole block,
// and no result of the task depends on them, so they count as zero.
void transform_pixels(Planes to, const Work& work, const Rows& image, int y, Index left, int blocks) {
  Row rows[kPoints];
  for (int r = 0; r < kPoints; ++r) rows[r] = image.at(y + r - 1 <= work.end_row ? y + r - 1 : -1);
  const Index padding = whole_vectors(image.width);
  for (int c = 0, channels = image.channels; c < channels; ++c)
    for (int v = 0; v * kLanes < blocks; ++v) {
      const Index x = left + v * kSpan;
      const auto read = [&](int r) CASSI_LAMBDA {
        const float* const row = rows[r][c];
        Vec d[kResults];
        CASSI_UNROLL
        for (int i = 0; i < kResults; ++i) d[i] = load(row + std::min(x + i * kLanes, padding));
        deal(d);
        const Vec before = splat(row[x - 1]), after = splat(row[std::min(x + kSpan, padding)]);
        return Line<kPoints>{from_left(before, d[3]), d[0], d[1], d[2], d[3], from_right(d[0], after)};
      };
      along_both_axes<kPoints, kPoints, from_pixels>(read, [&](int across, const Line<kPoints>& line) CASSI_LAMBDA {
        to.put(across, c * to.pitch + v * kLanes, line);
      });
    }
}

// From a channel to a lane, back to rows.
void write_results(Planes from, const Work& work, int y, Index left, int blocks) {
  const int height = std::min(kResults, work.end_row - y), channels = work.out.channels;
  Row rows[kResults];
  for (int r = 0; r < height; ++r) rows[r] = work.out.at(y + r);
  for (int first = 0; first < channels; first += kLanes) {
    Vec bias{};
    for (int i = 0; work.bias.data && i < std::min(kLanes, channels - first); ++i)
      bias[i] = work.bias.data[(first + i) * work.bias.output];
    for (int block = 0; block < blocks; block += kLanes / kResults) {
      Vec pixels[kResults][kLanes];
      for (int i = 0; i < kLanes / kResults; ++i)
        along_both_axes<kPoints, kResults, to_results>(
            [&](int across) CASSI_LAMBDA { return from.get(across, (block + i) * from.pitch + first); },
            [&](int r, const Line<kResults>& line) CASSI_LAMBDA {
              CASSI_UNROLL
              for (int j = 0; j < kResults; ++j) pixels[r][i * kResults + j] = line[j] + bias;
            });
      for (int r = 0; r < height; ++r) {
        Vec square[kLanes];
        CASSI_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = pixels[r][i];
        transpose(square);
        float* to = rows[r][first] + left + block * kResults;
        CASSI_UNROLL
        for (int i = 0; i < kLanes; ++i, to += rows[r].pitch)
          if (first + i < channels) store(to, square[i]);
      }
    }
  }
}

// The results' gradients at the pixels that the task owns, a channel to a lane.
void transform_gradients(Planes to, const Work& work, int y, Index left, int blocks) {
  Row rows[kResults];
  for (int r = 0; r < kResults; ++r) rows[r] = work.a.at(y + r < work.end_row ? y + r : -1);
  for (int first = 0, channels = work.a.channels; first < channels; first += kLanes)
    for (int block = 0; block < blocks; block += kLanes / kResults) {
      const Index x = left + block * kResults;
      const IntVec owned = lanes_within(x, work.owned_begin, work.owned_end);
      Vec pixels[kResults][kLanes];
      for (int r = 0; r < kResults; ++r) {
        Vec square[kLanes];
        CASSI_UNROLL
        for (int i = 0; i < kLanes; ++i)
          square[i] = first + i < channels ? keep_lanes(load(rows[r][first + i] + x), owned) : Vec{};
        transpose(square);
        std::copy_n(square, kLanes, pixels[r]);
      }
      for (int i = 0; i < kLanes / kResults; ++i)
        along_both_axes<kResults, kPoints, from_results>(
            [&](int r) CASSI_LAMBDA {
              const Vec* const p = pixels[r] + i * kResults;
              return Line<kResults>{p[0], p[1], p[2], p[3]};
            },
            [&](int across, const Line<kPoints>& line)
                CASSI_LAMBDA { to.put(across, (block + i) * to.pitch + first, line); });
    }
}

}  // namespace

void convolve_blocks(const Work& work, int y) {
  if ((y - work.first_row) % kResults) return;
  const int inputs = work.a.channels, outputs = work.out.channels;
  const Planes weights(work.kept, inputs, outputs);
  if (work.takes_weights_at(y)) transform_weights(weights, oriented_weight(work), inputs, outputs);

  const BlockPlanes planes(work.scratch, inputs, outputs, 1);
  Product p = plane_by_plane(planes.pixels, weights, planes.results, work);
  p.inputs = inputs;
  p.weight.output = 1, p.weight.input = planes.pixels.pitch;
  for (Index left = 0, end = whole_vectors(work.out.width); left < end; left += kSpan) {
    const int blocks = p.outputs = std::min(kSpan, end - left) / kResults;
    transform_pixels(planes.pixels, work, work.a, y, left, blocks);
    multiply_matrices(p);
    write_results(planes.results, work, y, left, blocks);
  }
}

void correlate_blocks(const Work& work, int y) {
  if ((y - work.first_row) % kResults) return;
  const int inputs = work.b.channels, outputs = work.a.channels;
  const BlockPlanes planes(work.scratch, inputs, outputs, kGradientVectors);
  Product p = plane_by_plane(planes.pixels, planes.results, Planes(work.sums, inputs, outputs), work);
  p.outputs = inputs;
  p.weight.output = planes.pixels.pitch, p.weight.input = 1;
  p.addend = p.out, p.addend_group = p.out_group;
  for (Index left = 0; left < work.owned_end; left += kGradientVectors * kSpan) {
    const int blocks = p.inputs = (std::min(kGradientVectors * kSpan, work.owned_end - left) + kResults - 1) / kResults;
    transform_pixels(planes.pixels, work, work.b, y, left, blocks);
    transform_gradients(planes.results, work, y, left, blocks);
    multiply_matrices(p);
  }
}

Memory convolve_blocks_memory(const Step& step, Index) {
  const int inputs = step.in[0].channels, outputs = step.out.channels;
  return {0, Planes::floats(inputs, outputs), BlockPlanes::floats(inputs, outputs, 1)};
}

Memory correlate_blocks_memory(const Step& step, Index) {
  const int inputs = step.weight.inputs, outputs = step.weight.outputs;
  return {Planes::floats(inputs, outputs), 0, BlockPlanes::floats(inputs, outputs, kGradientVectors)};
}

void write_block_sums(const Step& step, float* sums, float factor, float* result) {
  const int inputs = step.weight.inputs, outputs = step.weight.outputs;
  const Planes from(sums, inputs, outputs);
  for (int i = 0; i < inputs; ++i)
    for (int first = 0; first < outputs; first += kLanes)
      along_both_axes<kPoints, kTaps, to_taps>(
          [&](int across) CASSI_LAMBDA { return from.get(across, i * from.pitch + first); },
          [&](int r, const Line<kTaps>& line) CASSI_LAMBDA {
            for (int lane = 0; lane < std::min(kLanes, outputs - first); ++lane)
              for (int j = 0; j < kTaps; ++j)
                result[((Index{first + lane} * inputs + i) * kTaps + r) * kTaps + j] = factor * line[j][lane];
          });
}

}  // namespace cassi::fused
