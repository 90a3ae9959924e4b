// out = x W^T + bias, in float32, with W widened in registers from the type it is stored in.
//   x       [n_tokens, n_inputs]
//   panels  [n_panels, n_inputs, 32]: W, 32 outputs at a time, so that reading it is one stream
// A few tokens are bound by memory, and read each weight once; many are bound by arithmetic.
// Every output is summed in input order, so it is the same whatever else is in the step.
#include "cpu/simd/simd.h"

namespace kvext::cpu {
namespace {

constexpr int kTileTokens = kRegisters == 32 ? 12 : 6;
constexpr int kPrefetchBytes = 4096;
constexpr int kBlockBytes = 384 << 10;  // of x: it stays in L2 while the panels pass by
constexpr int kTaskBytes = 32 << 10;    // of W

// x is [n_inputs, kTokens]. Computes `kVectors` vectors of outputs, from `first_output` on.
template <int kTokens, int kVectors, class T>
void multiply(const Linear& l, const float* x, const T* w, int first_token, int first_output) {
  Vec sums[kTokens][kVectors] = {};
  for (const T* end = w + int64_t{l.n_inputs} * kPanelWidth; w < end; w += kPanelWidth) {
    KVEXT_UNROLL
    for (size_t byte = 0; byte < kPanelWidth * sizeof(T); byte += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(w) + kPrefetchBytes + byte);
    }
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
  alignas(64) float results[kTokens][kVectors * kLanes];
  KVEXT_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    KVEXT_UNROLL
    for (int v = 0; v < kVectors; ++v) store(results[t] + v * kLanes, sums[t][v]);
  }
  for (int i = 0; i < kVectors * kLanes && first_output + i < l.n_outputs; i += kLanes) {
    const int output = first_output + i, n = l.n_outputs - output;
    const Vec bias = l.bias ? load(l.bias + output, n) : Vec{};
    for (int t = 0; t < kTokens; ++t) {
      store(l.out.at<float>(first_token + t) + output, load(results[t] + i) + bias, n);
    }
  }
}

template <class T>
void multiply_panel(const Linear& l, const float* tiles, int panel, int begin, int end) {
  const T* w = static_cast<const T*>(l.panels) + int64_t{panel} * l.n_inputs * kPanelWidth;
  for (int token = begin; token < end; token += kTileTokens) {
    with_count<kTileTokens>(end - token, [&](auto n_tokens) {
      constexpr int kVectors = std::min(kPanelWidth / kLanes, n_tokens <= 2 ? 4 : 2);
      for (int i = 0; i < kPanelWidth; i += kVectors * kLanes) {
        multiply<n_tokens, kVectors>(l, tiles + int64_t{token} * l.n_inputs, w + i, token,
                                     panel * kPanelWidth + i);
      }
    });
  }
}

// Interleaves a tile's tokens. Rows of x a power of two apart would share their cache sets.
void pack_tile(const Linear& l, float* tiles, int first_token) {
  with_count<kTileTokens>(l.n_tokens - first_token, [&](auto n_tokens) {
    float* __restrict to = tiles + int64_t{first_token} * l.n_inputs;
    const Heads x = l.x;
    for (int i = 0; i < l.n_inputs; ++i) {
      KVEXT_UNROLL
      for (int t = 0; t < n_tokens.value; ++t) *to++ = x.at<float>(first_token + t)[i];
    }
  });
}

}  // namespace

template <>
void add_vector_stages<kInstructionSet>(Program& program, const Linear& l) {
  Scratch* tiles = &program.scratch;
  const int64_t token_bytes = int64_t{l.n_inputs} * sizeof(float);
  if (l.n_tokens > 1) {
    tiles->reserve(l.n_tokens * token_bytes);
    program.add(ceil_div(l.n_tokens, kTileTokens),
                [=](int64_t tile) { pack_tile(l, tiles->as<float>(), tile * kTileTokens); });
  }
  const int n_tiles = ceil_div(l.n_tokens, kTileTokens);
  const int n_blocks = ceil_div(
      n_tiles, std::max<int64_t>(48 / kTileTokens, kBlockBytes / token_bytes / kTileTokens));
  const int n_panels = ceil_div(l.n_outputs, kPanelWidth);
  const int per_task = ceil_div(kTaskBytes, int64_t{l.n_inputs} * kPanelWidth * size_of(l.dtype));
  const int64_t per_block = ceil_div(n_panels, per_task);
  program.add(n_blocks * per_block, [=](int64_t task) {
    const float* x = l.n_tokens > 1 ? tiles->as<float>() : l.x.at<float>(0);
    const int64_t block = task / per_block;
    const int begin = block * n_tiles / n_blocks * kTileTokens;
    const int end = std::min<int>(l.n_tokens, (block + 1) * n_tiles / n_blocks * kTileTokens);
    const int first = task % per_block * per_task;
    for (int panel = first; panel < std::min(n_panels, first + per_task); ++panel) {
      with_type(l.dtype, [&](auto t) { multiply_panel<decltype(t)>(l, x, panel, begin, end); });
    }
  });
}

}  // namespace kvext::cpu
