// Dense steps with bfloat16 products and float32 sums. The rings stay float32: each step rounds its own operands.
//
// A convolution pairs neighbouring input channels, and its weight's gradient neighbouring pixels. A 3 × 3 window uses
// Winograd's method down the columns only, in strips of four rows: along both axes it would round too much.
#include "cpu/fused/kinds.h"
#include "cpu/fused/pairs.h"
#include "cpu/fused/product.h"
#include "cpu/fused/winograd.h"

namespace cassi::fused {

#if defined(__AVX512BF16__)

namespace {

using namespace winograd;

constexpr int kFewestChannels = 10;  // with fewer on either side, rounding costs as much as the products save
constexpr Index kPanel = 4 * kLanes;
constexpr Index kStagedFloats = 4096;  // that stay in the first-level cache between rounding and use

// So many equal pieces of at most `most`, in whole units.
constexpr Index piece_of(Index length, Index most, Index unit) {
  const Index pieces = (length + most - 1) / most;
  return (length + pieces * unit - 1) / (pieces * unit) * unit;
}

Product product_of_pairs(const Work& work) {
  Product p;
  p.paired = true, p.prefetch = work.prefetch;
  return p;
}

// Pointwise convolutions

Index staged_width(Index pairs) { return std::max(kPanel, kStagedFloats / pairs / kPanel * kPanel); }

// [pair of inputs][output] for each group.
void pair_weights(const Work& work, int inputs, int outputs) {
  const Strided w = oriented_weight(work);
  const Index per_group = work.step->weight.outputs / work.step->groups * work.weight.output;
  float* to = work.kept;
  for (int group = 0; group < work.step->groups; ++group)
    for (int i = 0; i < inputs; i += 2, to += outputs)
      for (int first = 0; first < outputs; first += kLanes) {
        const int count = std::min(kLanes, outputs - first);
        const float* const from = w.data + group * per_group + first * w.output + i * w.input;
        const Vec second = i + 1 < inputs ? load_strided(from + w.input, w.output, count) : Vec{};
        store_first(to + first, paired(load_strided(from, w.output, count), second), count);
      }
}

void convolve_pairs(const Work& work, int y) {
  const int groups = work.step->groups, inputs = work.a.channels / groups, outputs = work.out.channels / groups;
  if (work.takes_weights_at(y)) pair_weights(work, inputs, outputs);
  const Row in = work.a.at(y), out = work.out.at(y), addend = work.b.channels ? work.b.at(y) : Row{};
  const Index end = whole_vectors(work.out.width), width = piece_of(end, staged_width(pairs_in(inputs)), kLanes);
  Product p = product_of_pairs(work);
  p.outputs = outputs, p.inputs = pairs_in(inputs);
  p.in[0] = work.scratch, p.in_pitch = pitch_for(width);
  p.bias = work.bias;
  for (int group = 0; group < groups; ++group) {
    p.weight = {work.kept + Index{group} * p.inputs * outputs, 1, outputs};
    if (work.bias.data) p.bias.data = work.bias.data + group * outputs * work.bias.output;
    for (Index left = 0; left < end; left += width) {
      const Index count = std::min(width, end - left);
      float* to = work.scratch;
      for (int i = 0; i < inputs; i += 2, to += p.in_pitch) {
        const float* const first = in[group * inputs + i] + left;
        const float* const second = i + 1 < inputs ? first + in.pitch : work.a.zeros;
        for (Index x = 0; x < count; x += kLanes) store(to + x, paired(load(first + x), load(second + x)));
      }
      p.vectors = count / kLanes;
      p.out = {out[group * outputs] + left, out.pitch};
      if (addend.data) p.addend = {addend[group * outputs] + left, addend.pitch};
      multiply_matrices(p);
    }
  }
}

Memory convolve_pairs_memory(const Step& step, Index) {
  const Index pairs = pairs_in(step.in[0].channels / step.groups);
  return {0, whole_vectors(pairs * step.out.channels), pairs * pitch_for(staged_width(pairs))};
}

// Sums over pixels

constexpr Index kPairedSpan = 2 * kLanes;  // pixels in one vector of pairs

// to[pair of pixels][channel], from a vector of such pairs for each of kLanes channels.
CASSI_INLINE void store_transposed(Row to, Vec (&square)[kLanes]) {
  transpose(square);
  CASSI_UNROLL
  for (int i = 0; i < kLanes; ++i, advance(to.data, to.pitch)) store(to.data, square[i]);
}

Index summed_width(Index pitch) {
  return std::max(4 * kPairedSpan, 2 * kStagedFloats / pitch / kPairedSpan * kPairedSpan);
}

void correlate_pairs(const Work& work, int y) {
  const DenseLayout layout(*work.step);
  const Row across = (layout.transposes_a ? work.a : work.b).at(y),
            down = (layout.transposes_a ? work.b : work.a).at(y);
  const Index begin = work.owned_begin, end = work.owned_end, start = begin / kLanes * kLanes;
  const Index width = piece_of(end - start, summed_width(layout.pitch), kPairedSpan);
  const Row transposed{work.scratch, layout.pitch}, rounded{transposed[width / 2], pitch_for(width / 2)};
  Product p = product_of_pairs(work);
  p.outputs = layout.down, p.vectors = layout.pitch / kLanes;
  p.in[0] = transposed.data, p.in_pitch = layout.pitch;
  p.weight = {rounded.data, rounded.pitch, 1};
  for (int group = 0; group < work.step->groups; ++group)
    for (Index left = start; left < end; left += width) {
      const Index count = std::min(width, end - left);
      for (Index x = 0; x < count; x += kPairedSpan) {
        const Within low(left + x, begin, end), high(left + x + kLanes, begin, end);
        const auto pairs = [&](const float* row) CASSI_LAMBDA { return narrowed(low.of(row), high.of(row)); };
        for (int c = 0; c < layout.down; ++c) store(rounded[c] + x / 2, pairs(down[group * layout.down + c]));
        for (int first = 0; first < layout.across; first += kLanes) {
          Vec square[kLanes];
          const float* row = across[group * layout.across + first];
          CASSI_UNROLL
          for (int i = 0; i < kLanes; ++i, advance(row, across.pitch))
            square[i] = first + i < layout.across ? pairs(row) : Vec{};
          store_transposed({transposed[x / 2] + first, transposed.pitch}, square);
        }
      }
      p.inputs = pairs_in(count);
      p.out = p.addend = {work.sums + group * layout.group_size(), layout.pitch};
      multiply_matrices(p);
    }
}

Memory correlate_pairs_memory(const Step& step, Index) {
  const DenseLayout layout(step);
  const Index pairs = summed_width(layout.pitch) / 2;
  return {step.groups * layout.group_size(), 0, pairs * layout.pitch + layout.down * pitch_for(pairs)};
}

// 3 × 3 windows

// The six rows around a strip. As for Winograd's blocks, those that the task never makes count as zero.
struct Strip {
  Row rows[kPoints];

  Strip(const Work& work, const Rows& image, int y) {
    for (int r = 0; r < kPoints; ++r) rows[r] = image.at(y + r - 1 <= work.end_row ? y + r - 1 : -1);
  }

  CASSI_INLINE Line<kPoints> transformed(int channel, Index x) const {
    Line<kPoints> line;
    CASSI_UNROLL
    for (int r = 0; r < kPoints; ++r) line[r] = load(rows[r][channel] + x);
    return from_pixels(line);
  }
};

// [point][pair of inputs][column][output].
void pair_strip_weights(const Work& work, int inputs, int outputs) {
  const Strided w = oriented_weight(work);
  const Index per_point = pairs_in(inputs) * kTaps * outputs;
  for (int i = 0; i < inputs; i += 2)
    for (int j = 0; j < kTaps; ++j)
      for (int first = 0; first < outputs; first += kLanes) {
        const int count = std::min(kLanes, outputs - first);
        const auto transformed = [&](int input) CASSI_LAMBDA {
          Line<kTaps> taps{};
          for (int r = 0; r < kTaps && input < inputs; ++r)
            taps[r] =
                load_strided(w.data + first * w.output + input * w.input + r * w.row + j * w.column, w.output, count);
          return from_taps(taps);
        };
        const Line<kPoints> even = transformed(i), odd = transformed(i + 1);
        float* const to = work.kept + (i / 2 * kTaps + j) * outputs + first;
        for (int point = 0; point < kPoints; ++point)
          store_first(to + point * per_point, paired(even[point], odd[point]), count);
      }
}

// Each row of pairs has a vector of zeros in front, which also ends the row before it.
struct StripPixels {
  Index pitch, per_point;

  StripPixels(Index rows, Index floats)
      : pitch(pitch_for(floats + kLanes)), per_point(pitch_for(rows * pitch + kLanes)) {}
  Index floats() const { return kPoints * per_point; }
  float* row(float* scratch, Index number) const { return scratch + kLanes + number * pitch; }

  // Fills a row at each point from line(x), the vectors of pairs at float x.
  template <typename Pairs>
  CASSI_INLINE void fill(float* to, Index floats, Pairs line) const {
    for (int point = 0; point < kPoints; ++point)
      store(to + point * per_point - kLanes, Vec{}), store(to + point * per_point + floats, Vec{});
    for (Index x = 0; x < floats; x += kLanes) {
      const Line<kPoints> pairs = line(x);
      CASSI_UNROLL
      for (int point = 0; point < kPoints; ++point) store(to + point * per_point + x, pairs[point]);
    }
  }
};

template <Vec Join(Vec, Vec)>
CASSI_INLINE Line<kPoints> joined(Line<kPoints> a, const Line<kPoints>& b) {
  CASSI_UNROLL
  for (int point = 0; point < kPoints; ++point) a[point] = Join(a[point], b[point]);
  return a;
}

void convolve_strips(const Work& work, int y) {
  if ((y - work.first_row) % kResults) return;
  const int inputs = work.a.channels, outputs = work.out.channels, height = std::min(kResults, work.end_row - y);
  if (work.takes_weights_at(y)) pair_strip_weights(work, inputs, outputs);
  const Index end = whole_vectors(work.out.width), width = piece_of(end, kPanel, kLanes);
  const Strip strip(work, work.a, y);
  const StripPixels pixels(pairs_in(inputs), end);
  for (int i = 0; i < inputs; i += 2)
    pixels.fill(pixels.row(work.scratch, i / 2), end, [&](Index x) CASSI_LAMBDA {
      return joined<paired>(strip.transformed(i, x), i + 1 < inputs ? strip.transformed(i + 1, x) : Line<kPoints>{});
    });

  Product p = product_of_pairs(work);
  p.groups = kPoints, p.outputs = outputs, p.inputs = pairs_in(inputs), p.columns = kTaps;
  p.weight = {work.kept, 1, kTaps * outputs, 0, outputs}, p.weight_group = p.inputs * p.weight.input;
  p.in_pitch = pixels.pitch, p.in_group = pixels.per_point;
  p.out = {work.scratch + pixels.floats(), width}, p.out_group = pitch_for(outputs * width);
  Row rows[kResults];
  for (int r = 0; r < height; ++r) rows[r] = work.out.at(y + r);
  for (Index left = 0; left < end; left += width) {
    p.in[0] = pixels.row(work.scratch, 0) + left, p.vectors = std::min(width, end - left) / kLanes;
    multiply_matrices(p);
    for (int c = 0; c < outputs; ++c) {
      const Vec bias = splat(work.bias.data ? work.bias.data[c * work.bias.output] : 0);
      for (Index x = 0; x < p.vectors * kLanes; x += kLanes) {
        Line<kPoints> line;
        CASSI_UNROLL
        for (int point = 0; point < kPoints; ++point) line[point] = load(p.out[c] + point * p.out_group + x);
        const Line<kResults> results = to_results(line);
        CASSI_UNROLL
        for (int r = 0; r < kResults; ++r)
          if (r < height) store(rows[r][c] + left + x, results[r] + bias);
      }
    }
  }
}

Memory convolve_strips_memory(const Step& step, Index width) {
  const Index pairs = pairs_in(step.in[0].channels), outputs = step.out.channels;
  return {0, whole_vectors(kPoints * pairs * kTaps * outputs),
          StripPixels(pairs, whole_vectors(width)).floats() + kPoints * pitch_for(outputs * kPanel)};
}

// The running sums are [column][point][input][output].
void correlate_strips(const Work& work, int y) {
  if ((y - work.first_row) % kResults) return;
  const int inputs = work.b.channels, outputs = work.a.channels;
  const Index pitch = whole_vectors(outputs), end = whole_vectors(work.b.width);
  const Strip strip(work, work.b, y);
  const Index floats = whole_vectors(end / 2);
  const StripPixels pixels(inputs, floats);
  for (int i = 0; i < inputs; ++i)  // a vector beyond the end is the row's padding
    pixels.fill(pixels.row(work.scratch, i), floats, [&](Index x) CASSI_LAMBDA {
      return joined<narrowed>(strip.transformed(i, 2 * x), strip.transformed(i, 2 * x + kLanes));
    });

  Row rows[kResults];
  for (int r = 0; r < kResults; ++r) rows[r] = work.a.at(y + r < work.end_row ? y + r : -1);
  const Index width = piece_of(work.owned_end, summed_width(pitch), kPairedSpan);
  float* const gradients = work.scratch + pixels.floats();
  Product p = product_of_pairs(work);
  p.outputs = inputs, p.vectors = pitch / kLanes;
  p.in_pitch = pitch;
  const Index per_point = pitch_for(width / 2 * pitch);
  for (Index left = 0; left < work.owned_end; left += width) {
    const Index count = std::min(width, work.owned_end - left);
    for (Index x = 0; x < count; x += kPairedSpan) {
      const Within low(left + x, work.owned_begin, work.owned_end),
          high(left + x + kLanes, work.owned_begin, work.owned_end);
      for (int first = 0; first < outputs; first += kLanes) {
        Vec squares[kPoints][kLanes];
        for (int i = 0; i < kLanes; ++i) {
          const auto transformed = [&, c = first + i](const Within& owned) CASSI_LAMBDA {
            return from_results(
                {owned.of(rows[0][c]), owned.of(rows[1][c]), owned.of(rows[2][c]), owned.of(rows[3][c])});
          };
          const auto pairs =
              first + i < outputs ? joined<narrowed>(transformed(low), transformed(high)) : Line<kPoints>{};
          CASSI_UNROLL
          for (int point = 0; point < kPoints; ++point) squares[point][i] = pairs[point];
        }
        for (int point = 0; point < kPoints; ++point) {
          Vec square[kLanes];
          CASSI_UNROLL
          for (int i = 0; i < kLanes; ++i) square[i] = squares[point][i];
          store_transposed({gradients + point * per_point + x / 2 * pitch + first, pitch}, square);
        }
      }
    }
    p.inputs = pairs_in(count);
    for (int point = 0; point < kPoints; ++point)
      for (int j = 0; j < kTaps; ++j) {
        p.weight = {after_halves(pixels.row(work.scratch, 0) + point * pixels.per_point, left + j - 1), pixels.pitch,
                    1};
        p.in[0] = gradients + point * per_point;
        p.out = p.addend = {work.sums + (j * kPoints + point) * inputs * pitch, pitch};
        multiply_matrices(p);
      }
  }
}

Memory correlate_strips_memory(const Step& step, Index width) {
  const Index inputs = step.weight.inputs, pitch = whole_vectors(step.weight.outputs);
  const StripPixels pixels(inputs, whole_vectors(whole_vectors(width) / 2));
  return {kTaps * kPoints * inputs * pitch, 0, pixels.floats() + kPoints * pitch_for(summed_width(pitch) / 2 * pitch)};
}

void write_strip_sums(const Step& step, float* sums, float factor, float* result) {
  const Index inputs = step.weight.inputs, outputs = step.weight.outputs, pitch = whole_vectors(outputs);
  for (int first = 0; first < outputs; first += kLanes)
    for (int i = 0; i < inputs; ++i)
      for (int j = 0; j < kTaps; ++j) {
        Line<kPoints> line;
        CASSI_UNROLL
        for (int point = 0; point < kPoints; ++point)
          line[point] = load(sums + ((j * kPoints + point) * inputs + i) * pitch + first);
        const Line<kTaps> taps = to_taps(line);
        for (int lane = 0; lane < std::min<Index>(kLanes, outputs - first); ++lane)
          for (int r = 0; r < kTaps; ++r)
            result[(((first + lane) * inputs + i) * kTaps + r) * kTaps + j] = factor * taps[r][lane];
      }
}

}  // namespace

bool runs_pairs() { return __builtin_cpu_supports("avx512bf16"); }

std::optional<Kind> narrow_kind(const Step& step) {
  if (step.kind == "convolve_blocks") return Kind{convolve_strips, convolve_strips_memory};
  if (step.kind == "correlate_blocks") return Kind{correlate_strips, correlate_strips_memory, write_strip_sums};
  const WeightShape& shape = step.weight;
  if (shape.rows * shape.columns > 1 || std::min(shape.outputs / step.groups, shape.inputs) < kFewestChannels)
    return {};
  if (step.kind == "convolve") return Kind{convolve_pairs, convolve_pairs_memory};
  // Each sample's own sums are Gram matrices, which stay in float32 on every backend.
  if (step.kind == "correlate" && !step.per_sample) return Kind{correlate_pairs, correlate_pairs_memory, write_sums};
  return {};
}

#else

bool runs_pairs() { return false; }
std::optional<Kind> narrow_kind(const Step&) { return {}; }

#endif

}  // namespace cassi::fused
