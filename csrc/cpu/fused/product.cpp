#include "cpu/fused/product.h"

#include "cpu/fused/pairs.h"

namespace cassi::fused {
namespace {

constexpr int kTileVectors = kRegisters == 32 ? 4 : 3;
constexpr int kWideTileVectors = kRegisters / 4;  // for groups with too few outputs to fill a tile

template <int Outputs, int Vectors, bool Windowed, bool Paired>
CASSI_INLINE void tile(const Product& p, int group, int first, Index x) {
  Vec sums[Outputs][Vectors] = {};
  if (p.bias.data) {
    const float* bias = p.bias.data + (Index{group} * p.outputs + first) * p.bias.output;
    CASSI_UNROLL
    for (int m = 0; m < Outputs; ++m, advance(bias, p.bias.output)) {
      CASSI_UNROLL
      for (int n = 0; n < Vectors; ++n) sums[m][n] = splat(*bias);
    }
  }

  constexpr bool kHasTime = Outputs * Vectors >= kRegisters / 4;
  Prefetcher lines(*p.prefetch, kHasTime * p.rows * p.inputs);
  const Strided w = p.weight;
  const Index pitch = p.in_pitch;
  const int columns = Windowed ? p.columns : 1;
  for (int r = 0; r < p.rows; ++r) {
    const float* in = p.in[r] + group * p.in_group + x - columns / 2;
    const float* weights = w.data + group * p.weight_group + first * w.output + r * w.row;
    for (int k = p.inputs; k > 0; --k, in += pitch, weights += w.input) {
      if constexpr (kHasTime) lines.request();
      const float* tap = weights;
#pragma GCC unroll 1
      for (int j = 0; j < columns; ++j, tap += w.column) {
        Vec pixels[Vectors];
        CASSI_UNROLL
        for (int n = 0; n < Vectors; ++n) pixels[n] = load(in + j + n * kLanes);
        CASSI_UNROLL
        for (int m = 0; m < Outputs; ++m) {
          const Vec weight = splat_weight<Paired>(tap + m * w.output);
          CASSI_UNROLL
          for (int n = 0; n < Vectors; ++n) sums[m][n] = add_product<Paired>(sums[m][n], weight, pixels[n]);
        }
      }
    }
  }

  // Added last, so that a long running sum does not swallow the small terms one by one.
  if (p.addend.data) {
    const float* addend = p.addend[first] + group * p.addend_group + x;
    CASSI_UNROLL
    for (int m = 0; m < Outputs; ++m, advance(addend, p.addend.pitch)) {
      CASSI_UNROLL
      for (int n = 0; n < Vectors; ++n) sums[m][n] += load(addend + n * kLanes);
    }
  }
  float* out = p.out[first] + group * p.out_group + x;
  CASSI_UNROLL
  for (int m = 0; m < Outputs; ++m, advance(out, p.out.pitch)) {
    CASSI_UNROLL
    for (int n = 0; n < Vectors; ++n) store(out + n * kLanes, sums[m][n]);
  }
}

// All outputs for a few vectors of pixels, whose inputs stay in the first-level cache meanwhile.
template <int Vectors, bool Windowed, bool Paired>
__attribute__((noinline)) void panel(const Product p, Index x) {
  constexpr int kTall = std::min(8, (kRegisters - Vectors - 1) / Vectors);
  for (int group = 0; group < p.groups; ++group) {
    int m = 0;
    if constexpr (kTall > 4)
      for (; m + kTall <= p.outputs; m += kTall) tile<kTall, Vectors, Windowed, Paired>(p, group, m, x);
    if constexpr (kTall >= 4)
      for (; m + 4 <= p.outputs; m += 4) tile<4, Vectors, Windowed, Paired>(p, group, m, x);
    for (; m + 2 <= p.outputs; m += 2) tile<2, Vectors, Windowed, Paired>(p, group, m, x);
    if (m < p.outputs) tile<1, Vectors, Windowed, Paired>(p, group, m, x);
  }
}

template <bool Windowed, bool Paired>
void all_panels(const Product& p) {
  Index done = 0;
  if (p.outputs < 4)
    for (; done + kWideTileVectors <= p.vectors; done += kWideTileVectors)
      panel<kWideTileVectors, Windowed, Paired>(p, done * kLanes);
  // Panels of nearly equal width, since a narrow last one would run at half the rate.
  for (Index panels = (p.vectors - done + kTileVectors - 1) / kTileVectors; panels > 0; --panels) {
    const int width = static_cast<int>((p.vectors - done + panels - 1) / panels);
    with_constant<kTileVectors>(width, [&](auto vectors) { panel<vectors, Windowed, Paired>(p, done * kLanes); });
    done += width;
  }
}

template <bool Paired>
double independent_products(int64_t rounds, int threads) {
  constexpr int kChains = kRegisters * 3 / 4;
#pragma omp parallel num_threads(threads) if (threads > 1)
  {
    Vec factor = splat(0.5f), chains[kChains] = {};
    asm volatile("" : "+m"(factor), "+m"(chains));  // hides the values, or the compiler would drop the loop
    for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
      for (Vec& chain : chains) chain = add_product<Paired>(chain, factor, chain);
    }
    asm volatile("" : : "m"(chains));
  }
  return static_cast<double>(rounds) * threads * kChains * kLanes * (1 + Paired);
}

}  // namespace

void multiply_matrices(const Product& p) {
  if constexpr (kHasPairs)
    if (p.paired) return (p.columns > 1 ? all_panels<true, kHasPairs> : all_panels<false, kHasPairs>)(p);
  (p.columns > 1 ? all_panels<true, false> : all_panels<false, false>)(p);
}

double multiply_adds(int64_t rounds, int threads, bool narrow) {
  if (narrow) return runs_pairs() ? independent_products<kHasPairs>(rounds, threads) : 0;
  return independent_products<false>(rounds, threads);
}

}  // namespace cassi::fused
