// out = x W^T + bias, in float32, with W widened in registers from the type it is stored in.
//   x       [n_tokens, n_inputs]
//   panels  [n_panels, n_inputs, 32]: W, 32 outputs at a time, so that reading it is one stream
// With a few tokens it is bound by memory, and reads each weight once. With many it is bound by
// arithmetic.
// Every output is summed in input order, so it is the same whatever else is in the step.
#include "cpu/panels.h"

namespace kvext::cpu {
namespace {

constexpr int kTileTokens = kRegisters == 32 ? 12 : 6;

// x is [n_inputs, kTokens]. Computes `kVectors` vectors of outputs, from `first_output` on.
template <int kTokens, int kVectors, class T>
void multiply(const Product& l, const float* x, const T* w, int first_token, int first_output) {
  Vec sums[kTokens][kVectors] = {};
  for (const T* end = w + int64_t{l.n_inputs} * kPanelWidth; w < end; w += kPanelWidth) {
    prefetch_ahead<kPanelWidth * sizeof(T)>(w);
    Vec weights[kVectors];
    KVEXT_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = load(w + v * kLanes);
    KVEXT_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const Vec input = splat(*x++);
      KVEXT_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[t][v] = fma(input, weights[v], sums[t][v]);
    }
  }
  Vec results[kTokens * kVectors];  // a copy, so that `sums` can stay in registers
  KVEXT_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    KVEXT_UNROLL
    for (int v = 0; v < kVectors; ++v) results[t * kVectors + v] = sums[t][v];
  }
  store_outputs(l, results, kTokens, kVectors, first_token, first_output);
}

// Interleaves a tile's tokens. Otherwise, rows of x that lie a power of two apart would compete for
// the same cache sets.
void pack_tile(const Product& l, char* tile, int first_token, int count) {
  with_count<kTileTokens>(count, [&](auto n_tokens) {
    float* __restrict to = reinterpret_cast<float*>(tile);
    const float* rows[n_tokens];
    for (int t = 0; t < n_tokens; ++t) rows[t] = l.x_of(first_token + t);
    for (int i = 0; i < l.n_inputs; ++i) {
      KVEXT_UNROLL
      for (int t = 0; t < n_tokens.value; ++t) *to++ = rows[t][i];
    }
  });
}

}  // namespace

template <>
void add_vector_stages<kInstructionSet>(Program& program, const Linear& l) {
  const int64_t n_inputs = l.n_inputs;
  const bool packs = l.n_tokens > 1;
  const auto multiply_panel = [=](const Product& p, char* tile, int panel, int token,
                                  int n_tokens) {
    const float* x = packs ? reinterpret_cast<float*>(tile) : p.x_of(0);
    with_type(p.dtype, [&](auto t) {
      const auto* w = static_cast<const decltype(t)*>(p.dense) + panel * n_inputs * kPanelWidth;
      across_panel<kTileTokens>(n_tokens, [&](auto count, auto n_vectors, int lane) {
        multiply<count, n_vectors>(p, x, w + lane, token, panel * kPanelWidth + lane);
      });
    });
  };
  add_products(program, l, kTileTokens, n_inputs * sizeof(float),
               n_inputs * kPanelWidth * size_of(l.dtype), packs, pack_tile, multiply_panel);
}

}  // namespace kvext::cpu
