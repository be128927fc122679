// A thread copies one head of a few neighbouring groups of pixels, and goes through each a block of queries at a time.
// The queries lie along the lanes, so that the softmax over the keys needs no shuffles. The weights never reach memory.
#include "cpu/attention.h"

#include <cmath>

#include "cpu/fused/lanes.h"
#include "cpu/fused/memory.h"
#include "cpu/fused/operands.h"
#include "cpu/fused/product.h"
#include "cpu/fused/softmax.h"

namespace cassi {
namespace {

using namespace fused;

constexpr int kBlock = 64;  // queries
constexpr int kStrip = 8;   // groups that are copied together, since they share cache lines

CASSI_INLINE void copy_rows(Row to, Row from, int rows, Index length) {
  constexpr Index kUsualWindow = 8;
  for (int row = 0; row < rows; ++row)
    if (length == kUsualWindow)
      std::memcpy(to[row], from[row], kUsualWindow * sizeof(float));
    else
      std::copy_n(from[row], length, to[row]);
}

// A matrix of channels × tokens for each group of a strip.
struct Packed {
  Row first;
  Index size;

  Row operator[](int group) const { return {first.data + group * size, first.pitch}; }
};

// The pixels of a group are a grid of rows × columns, `step` apart.
struct Groups {
  Index height, width;
  int rows, columns, step;

  int tokens() const { return rows * columns; }
  Index across() const { return width / columns; }
  Index count() const { return height / rows * across(); }

  Index origin(Index group) const {
    return step == 1 ? group / across() * rows * width + group % across() * columns
                     : group / across() * width + group % across();
  }

  // Between the image and the matrices of `strip` groups, in the direction that `Packs` says.
  template <bool Packs>
  void copy(float* image, Packed packed, int channels, int strip) const {
    const Index length = columns, span = step == 1 ? strip * length : width;
    for (int c = 0; c < channels; ++c)
      for (int y = 0; y < rows; ++y) {
        const Row pixels{image + (c * height + y * step) * width, step == 1 ? length : step};
        const Row tokens{packed[0][c] + y * length, packed.size};
        for (Index x = 0; c + 2 < channels && x < span; x += PrefetchList::kLineFloats)
          __builtin_prefetch(pixels.data + 2 * height * width + x);
        if (step == 1)
          copy_rows(Packs ? tokens : pixels, Packs ? pixels : tokens, strip, length);
        else if (Packs)
          transpose_matrix<false>(tokens, pixels, length, strip);
        else
          transpose_matrix<false>(pixels, tokens, strip, length);
      }
  }
};

Row from(Row matrix, Index column) { return {matrix.data + column, matrix.pitch}; }
Strided as_is(Row matrix) { return {matrix.data, matrix.pitch, 1}; }
Strided turned(Row matrix) { return {matrix.data, 1, matrix.pitch}; }

// out (rows × columns) = left (rows × inner) · right + addend.
void multiply(Row out, Strided left, Row right, int rows, int inner, int columns, Row addend = {}) {
  PrefetchList nothing;
  Product p;
  p.outputs = rows, p.inputs = inner, p.vectors = vectors_in(columns);
  p.weight = left, p.in[0] = right.data, p.in_pitch = right.pitch;
  p.out = out, p.addend = addend, p.prefetch = &nothing;
  multiply_matrices(p);
}

// One thread's matrices. Results take the place of q, and gradients those of q, k and v.
class Head {
 public:
  Head(const Groups& groups, int depth, Index part, float* memory)
      : groups_(groups), depth_(depth), tokens_(groups.tokens()), part_(part), scale_(1 / std::sqrt(float(depth))) {
    const auto lay = [&](Index rows, Index columns) {
      const Row matrix{memory ? memory + floats : nullptr, (vectors_in(columns) | 1) * kLanes};
      floats += rows * matrix.pitch;
      return matrix;
    };
    for (Packed* packed : {&q_, &k_, &v_, &gradient_}) {
      packed->first = lay(kStrip * (depth | 1), tokens_);
      packed->size = (depth | 1) * packed->first.pitch;
    }
    for (Row* by_key : {&weights_, &of_weights_}) *by_key = lay(tokens_, kBlock);
    for (Row* by_token : {&q_by_token_, &gradient_by_token_, &of_k_, &of_v_}) *by_token = lay(tokens_, depth);
  }

  void forward(int strip, float* qkv, Row position, float* out) const {
    copy_qkv<true>(strip, qkv);
    for (int group = 0; group < strip; ++group)
      for (int first = 0; first < tokens_; first += kBlock) {
        const int queries = weigh(group, position, first);
        multiply(from(q_[group], first), as_is(v_[group]), weights_, depth_, tokens_, queries);
      }
    groups_.copy<false>(out, q_, depth_, strip);
  }

  void backward(int strip, float* qkv, Row position, float* gradient, float* of_qkv, Row of_position) const {
    copy_qkv<true>(strip, qkv);
    groups_.copy<true>(gradient, gradient_, depth_, strip);
    for (int group = 0; group < strip; ++group) differentiate(group, position, of_position);
    copy_qkv<false>(strip, of_qkv);
  }

  Index floats = 0;

 private:
  template <bool Packs>
  void copy_qkv(int strip, float* qkv) const {
    if (!Packs) scale_q(strip);
    groups_.copy<Packs>(qkv, q_, depth_, strip);
    if (Packs) scale_q(strip);
    groups_.copy<Packs>(qkv + part_, k_, depth_, strip);
    groups_.copy<Packs>(qkv + 2 * part_, v_, depth_, strip);
  }

  void scale_q(int strip) const {
    for (int group = 0; group < strip; ++group)
      for (int c = 0; c < depth_; ++c)
        for (int x = 0; x < tokens_; x += kLanes) store(q_[group][c] + x, load(q_[group][c] + x) * scale_);
  }

  // The weights of the block of queries from `first`. Returns how many it has.
  int weigh(int group, Row position, int first) const {
    const int queries = std::min(kBlock, tokens_ - first);
    multiply(weights_, turned(k_[group]), from(q_[group], first), tokens_, depth_, queries, from(position, first));
    for (int x = 0; x < queries; x += kLanes) softmax_of(from(weights_, x), from(weights_, x), tokens_);
    return queries;
  }

  void differentiate(int group, Row position, Row of_position) const {
    const Row q = q_[group], k = k_[group], v = v_[group], gradient = gradient_[group];
    transpose_matrix<true>(q_by_token_, q, depth_, tokens_);
    transpose_matrix<true>(gradient_by_token_, gradient, depth_, tokens_);
    for (int first = 0; first < tokens_; first += kBlock) {
      const int queries = weigh(group, position, first);
      multiply(of_weights_, turned(v), from(gradient, first), tokens_, depth_, queries);
      for (int x = 0; x < queries; x += kLanes)
        through_softmax(from(weights_, x), from(of_weights_, x), from(of_weights_, x), tokens_);
      for (int key = 0; key < tokens_; ++key)
        for (int x = 0; x < queries; x += kLanes)
          store(of_position[key] + first + x, load(of_position[key] + first + x) + load(of_weights_[key] + x));
      const auto add = [&](Row sum, Row left, Row right) {
        multiply(sum, as_is(left), {right[first], right.pitch}, tokens_, queries, depth_, first ? sum : Row{});
      };
      multiply(from(q, first), as_is(k), of_weights_, depth_, tokens_, queries);
      add(of_k_, of_weights_, q_by_token_);
      add(of_v_, weights_, gradient_by_token_);
    }
    transpose_matrix<true>(k, of_k_, tokens_, depth_);
    transpose_matrix<true>(v, of_v_, tokens_, depth_);
  }

  const Groups groups_;
  const int depth_, tokens_;
  const Index part_;  // from q to k to v
  const float scale_;
  Packed q_, k_, v_, gradient_;
  Row weights_, of_weights_;                          // keys × a block of queries
  Row q_by_token_, gradient_by_token_, of_k_, of_v_;  // tokens × channels
};

float* floats_of(const std::optional<Tensor>& tensor, std::initializer_list<int64_t> shape) {
  if (!tensor) return nullptr;
  const Tensors alone{tensor};
  require_contiguous(checked(alone, 0));
  require_shape(*tensor, std::equal(shape.begin(), shape.end(), tensor->size, tensor->size + tensor->dims));
  return static_cast<float*>(tensor->data);
}

}  // namespace

void window_attention(const Tensor& qkv, const Tensor& position, const Tensor& out,
                      const std::optional<Tensor>& gradient, const std::optional<Tensor>& of_position, int window,
                      bool shuffled, int threads) {
  const Index batch = qkv.size[0], channels = qkv.size[1] / 3, height = qkv.size[2], width = qkv.size[3];
  const Index heads = position.size[0], plane = height * width, part = channels * plane;
  require(window > 0 && threads > 0 && heads > 0 && part > 0 && plane < INT32_MAX && channels % heads == 0 &&
              height % window == 0 && width % window == 0,
          "expected whole windows and whole heads");
  const Groups groups = shuffled ? Groups{height, width, int(height / window), int(width / window), window}
                                 : Groups{height, width, window, window, 1};
  const Index tokens = groups.tokens(), queries = (tokens + 15) / 16 * 16, depth = channels / heads;
  float* const in = floats_of(qkv, {batch, 3 * channels, height, width});
  float* const result = floats_of(out, {batch, gradient ? 3 * channels : channels, height, width});
  float* const of_result = floats_of(gradient, {batch, channels, height, width});
  float* const terms = floats_of(position, {heads, tokens, queries});
  float* const of_terms = floats_of(of_position, {threads, heads, tokens, queries});
  require(!gradient == !of_position, "expected a gradient together with room for that of the position");

  const Index floats = Head(groups, depth, part, nullptr).floats, tasks = batch * heads * groups.count();
  float* const memory = workspace(threads * floats);
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int thread = 0; thread < threads; ++thread) {
    std::fill_n(memory + thread * floats, floats, 0.f);  // stale values in the spare lanes may be slow denormals
    const Head head(groups, depth, part, memory + thread * floats);
    for (Index task = tasks * thread / threads, end = tasks * (thread + 1) / threads, strip; task < end;
         task += strip) {
      strip = std::min({Index{kStrip}, end - task, groups.across() - task % groups.across()});
      const Index sample = task / groups.count() / heads, index = task / groups.count() % heads;
      const Index at = index * depth * plane + groups.origin(task % groups.count());
      const Index of_qkv = 3 * sample * part + at, of_out = sample * part + at;
      const Row term{terms + index * tokens * queries, queries};
      const Row of_term{of_terms ? of_terms + (thread * heads + index) * tokens * queries : nullptr, queries};
      if (gradient)
        head.backward(strip, in + of_qkv, term, of_result + of_out, result + of_qkv, of_term);
      else
        head.forward(strip, in + of_qkv, term, result + of_out);
    }
  }
}

}  // namespace cassi
