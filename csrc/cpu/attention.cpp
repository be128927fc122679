// A thread copies one head of one group of pixels, and goes through it a block of queries at a time. The queries lie
// along the lanes, so that the softmax over the keys needs no shuffles. The weights never reach memory.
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

// The pixels of a group are a grid of rows × columns, `step` apart.
struct Groups {
  Index height, width;
  int rows, columns, step;

  int tokens() const { return rows * columns; }
  Index count() const { return height * width / tokens(); }

  Index origin(Index group) const {
    const Index across = width / columns, apart = step == 1 ? columns : 1, down = step == 1 ? rows : 1;
    return group / across * down * width + group % across * apart;
  }

  // Calls move(pixel, token, count) for runs of up to a vector of neighbours.
  template <typename Move>
  CASSI_INLINE void for_runs(float* image, Row packed, int channels, Move move) const {
    for (int c = 0; c < channels; ++c)
      for (int y = 0; y < rows; ++y) {
        float *const pixels = image + (c * height + y * step) * width, *const tokens = packed[c] + y * columns;
        if (step == 1)
          for (int x = 0; x < columns; x += kLanes) move(pixels + x, tokens + x, std::min(kLanes, columns - x));
        else
          for (int x = 0; x < columns; ++x) move(pixels + x * step, tokens + x, Constant<1>{});
      }
  }

  static CASSI_INLINE void move(float* to, const float* from, Constant<1>, float factor) { *to = *from * factor; }
  static CASSI_INLINE void move(float* to, const float* from, int count, float factor) {
    store_first(to, load_first(from, count) * factor, count);
  }

  void pack(Row to, float* image, int channels, float factor = 1) const {
    for_runs(image, to, channels, [=](float* pixel, float* token, auto count) { move(token, pixel, count, factor); });
  }

  void unpack(float* image, Row from, int channels, float factor = 1) const {
    for_runs(image, from, channels, [=](float* pixel, float* token, auto count) { move(pixel, token, count, factor); });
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

void turn(Row to, Row matrix, int rows, int columns) {
  for (int i = 0; i < rows; i += kLanes)
    for (int j = 0; j < columns; j += kLanes)
      transpose_square({to[j] + i, to.pitch}, {matrix[i] + j, matrix.pitch}, std::min(kLanes, rows - i),
                       std::min(kLanes, columns - j));
}

// One thread's matrices. Those named by_token are (tokens, depth), the weights are (keys, block), and the rest are
// (depth, tokens).
class Head {
 public:
  Head(const Groups& groups, int depth, Index part, float* memory)
      : groups_(groups), depth_(depth), tokens_(groups.tokens()), part_(part), scale_(1 / std::sqrt(float(depth))) {
    const auto lay = [&](std::initializer_list<Row*> matrices, Index rows, Index columns) {
      for (Row* matrix : matrices) {
        *matrix = {memory ? memory + floats : nullptr, (vectors_in(columns) | 1) * kLanes};
        floats += rows * matrix->pitch;
      }
    };
    lay({&q_, &k_, &v_, &result_, &gradient_}, depth, tokens_);
    lay({&weights_, &of_weights_}, tokens_, kBlock);
    lay({&q_by_token_, &gradient_by_token_, &of_k_by_token_, &of_v_by_token_}, tokens_, depth);
  }

  void forward(float* qkv, Row position, float* out) const {
    pack(qkv);
    for (int first = 0; first < tokens_; first += kBlock) {
      const int queries = weigh(position, first);
      multiply(from(result_, first), as_is(v_), weights_, depth_, tokens_, queries);
    }
    groups_.unpack(out, result_, depth_);
  }

  void backward(float* qkv, Row position, float* gradient, float* of_qkv, Row of_position) const {
    pack(qkv);
    groups_.pack(gradient_, gradient, depth_);
    turn(q_by_token_, q_, depth_, tokens_);
    turn(gradient_by_token_, gradient_, depth_, tokens_);
    for (int first = 0; first < tokens_; first += kBlock) {
      const int queries = weigh(position, first);
      multiply(of_weights_, turned(v_), from(gradient_, first), tokens_, depth_, queries);
      for (int x = 0; x < queries; x += kLanes)
        through_softmax(from(weights_, x), from(of_weights_, x), from(of_weights_, x), tokens_);
      for (int key = 0; key < tokens_; ++key)
        for (int x = 0; x < queries; x += kLanes)
          store(of_position[key] + first + x, load(of_position[key] + first + x) + load(of_weights_[key] + x));
      const auto add = [&](Row sum, Row left, Row right) {
        multiply(sum, as_is(left), {right[first], right.pitch}, tokens_, queries, depth_, first ? sum : Row{});
      };
      multiply(from(result_, first), as_is(k_), of_weights_, depth_, tokens_, queries);
      add(of_k_by_token_, of_weights_, q_by_token_);
      add(of_v_by_token_, weights_, gradient_by_token_);
    }
    groups_.unpack(of_qkv, result_, depth_, scale_);
    turn(result_, of_k_by_token_, tokens_, depth_);
    groups_.unpack(of_qkv + part_, result_, depth_);
    turn(result_, of_v_by_token_, tokens_, depth_);
    groups_.unpack(of_qkv + 2 * part_, result_, depth_);
  }

  Index floats = 0;

 private:
  void pack(float* qkv) const {
    groups_.pack(q_, qkv, depth_, scale_);
    groups_.pack(k_, qkv + part_, depth_);
    groups_.pack(v_, qkv + 2 * part_, depth_);
  }

  // The weights of the block of queries from `first`. Returns how many it has.
  int weigh(Row position, int first) const {
    const int queries = std::min(kBlock, tokens_ - first);
    multiply(weights_, turned(k_), from(q_, first), tokens_, depth_, queries, from(position, first));
    for (int x = 0; x < queries; x += kLanes) softmax_of(from(weights_, x), from(weights_, x), tokens_);
    return queries;
  }

  const Groups groups_;
  const int depth_, tokens_;
  const Index part_;  // from q to k to v
  const float scale_;
  Row q_, k_, v_, result_, gradient_, weights_, of_weights_;
  Row q_by_token_, gradient_by_token_, of_k_by_token_, of_v_by_token_;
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
    std::fill_n(memory + thread * floats, floats, 0.f);  // the lanes beyond the last query stay so
    const Head head(groups, depth, part, memory + thread * floats);
    for (Index task = tasks * thread / threads; task < tasks * (thread + 1) / threads; ++task) {
      const Index sample = task / groups.count() / heads, index = task / groups.count() % heads;
      const Index at = index * depth * plane + groups.origin(task % groups.count());
      const Index of_qkv = 3 * sample * part + at, of_out = sample * part + at;
      const Row term{terms + index * tokens * queries, queries};
      const Row of_term{of_terms ? of_terms + (thread * heads + index) * tokens * queries : nullptr, queries};
      if (gradient)
        head.backward(in + of_qkv, term, of_result + of_out, result + of_qkv, of_term);
      else
        head.forward(in + of_qkv, term, result + of_out);
    }
  }
}

}  // namespace cassi
