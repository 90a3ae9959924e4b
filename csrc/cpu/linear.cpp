// out = x W^T + bias, in float32, with W widened in registers from the type it is stored in.
//   x       [n_tokens, n_inputs]
//   panels  [n_panels, n_inputs, 32]: W, 32 outputs at a time, so that each is read in order
// With a few tokens it is bound by memory, and reads each weight once, in several streams (see
// panel_tasks.h). With many it is bound by arithmetic.
// Every output is summed in input order, so it is the same whatever else is in the step.
#include "cpu/panels.h"

namespace kvext::cpu {
namespace {

constexpr int kTileTokens = kRegisters == 32 ? 12 : 6;

// Loads two vectors of weights. Those of bfloat16 come as the even outputs and the odd ones, which
// takes half the instructions.
template <class T>
inline void load_two(Vec* two, const T* w) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    Bits pairs;
    std::memcpy(&pairs, w, sizeof pairs);
    two[0] = Vec(pairs << 16);
    two[1] = Vec(pairs & 0xffff0000);
  } else {
    two[0] = load(w);
    two[1] = load(w + kLanes);
  }
}

// Puts the even outputs and the odd ones back in order.
inline void interleave(Vec* two) {
  using Narrow = uint32_t __attribute__((vector_size(sizeof(Vec) / 2)));
  using Wide = uint64_t __attribute__((vector_size(sizeof(Vec))));
  Narrow halves[4];
  std::memcpy(halves, two, sizeof halves);
  for (int i = 0; i < 2; ++i) {
    const Wide even = __builtin_convertvector(halves[i], Wide);
    const Wide odd = __builtin_convertvector(halves[2 + i], Wide);
    two[i] = Vec(even | odd << 32);
  }
}

// Adds the products of `n_inputs` inputs to `totals`. x is [n_inputs, kTokens].
template <int kTokens, int kVectors, class T>
inline void add_inputs(Vec* totals, const float* x, const T* w, int n_inputs) {
  Vec sums[kTokens * kVectors];  // a copy, which can stay in registers
  _Pragma("GCC unroll 32") for (int i = 0; i < kTokens * kVectors; ++i) sums[i] = totals[i];
  for (const T* end = w + int64_t{n_inputs} * kPanelWidth; w < end; w += kPanelWidth) {
    Vec weights[kVectors];
    KVEXT_UNROLL
    for (int v = 0; v < kVectors; v += 2) load_two(weights + v, w + v * kLanes);
    KVEXT_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const Vec input = splat(*x++);
      KVEXT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[t * kVectors + v] = fma(input, weights[v], sums[t * kVectors + v]);
      }
    }
  }
  _Pragma("GCC unroll 32") for (int i = 0; i < kTokens * kVectors; ++i) totals[i] = sums[i];
}

template <int kTokens, class T>
__attribute__((noinline)) void multiply(const Product& p, const float* x, const Pass& pass) {
  constexpr int kVectors = vectors_for(kTokens, kTileTokens);
  const auto add = [&](Vec* sums, const char* panel, int lane, int64_t begin, int end) {
    const T* w = reinterpret_cast<const T*>(panel) + begin * kPanelWidth + lane;
    add_inputs<kTokens, kVectors>(sums, x + begin * kTokens, w, end - begin);
  };
  multiply_in_turns<kTokens, kVectors>(p, pass, p.n_inputs, add, [](Vec* sums) {
    if (!std::is_same_v<T, BFloat16>) return;
    for (int i = 0; i < kTokens * kVectors; i += 2) interleave(sums + i);
  });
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
  const bool packs = l.n_tokens > 1;
  const auto run_pass = [=](const Product& p, char* tile, const Pass& pass) {
    const float* x = packs ? reinterpret_cast<float*>(tile) : p.x_of(0);
    with_type(p.dtype, [&](auto t) {
      with_count<kTileTokens>(pass.n_tokens, [&](auto n) { multiply<n, decltype(t)>(p, x, pass); });
    });
  };
  add_products(program, l, kTileTokens, l.n_inputs * sizeof(float), packs, pack_tile, run_pass);
}

}  // namespace kvext::cpu
