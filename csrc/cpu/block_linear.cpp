// out = x W^T + bias, for W in 4-bit and 8-bit blocks, by integer dot products.
// Each block of x is rounded to 16-bit integers. Eight bits would cost as much accuracy as the
// weights' own rounding, and would let a last-place difference in x grow to that size.
// A few tokens are bound by memory, and read each weight once; many are bound by arithmetic.
// A token's result is the same whatever else is in the step.
#include "cpu/panels.h"

namespace kvext::cpu {
namespace {

constexpr int kTileTokens = kRegisters == 32 ? 8 : 4;

// One token's block of inputs. A tile is [n_blocks, its tokens] of these.
struct Inputs {
  uint32_t pairs[kBlockPairs];
  float scale;
  int32_t offsets[2];  // what the codes' zero adds to a dot product, negated: 4-bit, then 8-bit
};

Inputs round_block(const float* x, const float* input_scales, int n) {
  Vec values[kBlockInputs / kLanes], tops{}, taint{};
  for (int i = 0; i < kBlockInputs; i += kLanes) {
    Vec& value = values[i / kLanes] = i < n ? load(x + i, n - i) : Vec{};
    if (input_scales && i < n) value *= load(input_scales + i, n - i);
    tops = max(tops, max(value, -value)), taint += value * 0.0f;
  }
  const float top = largest(tops), inverse = top > 1e-30f ? 32767 / top : 0;
  uint32_t whole[kBlockInputs];
  Vec total{};
  for (int i = 0; i < kBlockInputs; i += kLanes) {
    const Vec shifted = values[i / kLanes] * inverse + kRounder;
    std::memcpy(whole + i, &shifted, sizeof shifted);
    total += shifted - kRounder;
  }
  const Vec4 both = sums(total, taint, Vec{}, Vec{});
  Inputs in;
  KVEXT_UNROLL
  for (int pair = 0; pair < kBlockPairs; ++pair) {
    in.pairs[pair] = (whole[first_of_pair(pair)] & 0xffff) | whole[first_of_pair(pair) + 4] << 16;
  }
  in.scale = top / 32767 + both[1];  // NaN if an input is not finite
  const int32_t sum = both[1] == 0 ? int32_t(both[0]) : 0;
  in.offsets[0] = -8 * sum, in.offsets[1] = -128 * sum;
  return in;
}

template <int kTokens, int kVectors, class R>
void multiply(const BlockLinear& l, const Inputs* x, const R* w, int lane, int first_token,
              int panel) {
  using Halves16 = uint16_t __attribute__((vector_size(sizeof(Vec))));
  Vec totals[kTokens * kVectors] = {};
  for (const R* end = w + l.wide.n_blocks; w < end; ++w, x += kTokens) {
    Ints dots[kTokens][kVectors];
    KVEXT_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      KVEXT_UNROLL
      for (int v = 0; v < kVectors; ++v) dots[t][v] = x[t].offsets[R::kBits / 8] + Ints{};
    }
    prefetch_ahead<sizeof w->scales>(w->scales);
    _Pragma("GCC unroll 1") for (int row = 0; row < kBlockPairs / R::kWordPairs; ++row) {
      prefetch_ahead<sizeof w->words[row]>(w->words[row]);
      KVEXT_UNROLL
      for (int j = 0; j < R::kWordPairs; ++j) {
        Ints codes[kVectors];
        KVEXT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Halves16 halves;
          std::memcpy(&halves, &w->words[row][lane + v * kLanes], sizeof halves);
          halves >>= j * R::kBits;
          codes[v] = Ints(j + 1 < R::kWordPairs ? halves & (2 * R::kZero - 1) : halves);
        }
        KVEXT_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const Ints pair = Ints(x[t].pairs[row * R::kWordPairs + j] + Bits{});
          KVEXT_UNROLL
          for (int v = 0; v < kVectors; ++v) dots[t][v] = dot(codes[v], pair, dots[t][v]);
        }
      }
    }
    KVEXT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec scale = load(w->scales + lane + v * kLanes);
      KVEXT_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        Vec& total = totals[t * kVectors + v];
        total = fma(__builtin_convertvector(dots[t][v], Vec), scale * x[t].scale, total);
      }
    }
    // Keeps a tile's totals in memory, where they leave the registers to the inner loop.
    if (kTokens > 1) asm("" : "+m"(totals));
  }
  store_outputs(l, totals, kTokens, kVectors, first_token, panel * kPanelWidth + lane);
}

}  // namespace

template <>
void add_vector_stages<kInstructionSet>(Program& program, const BlockLinear& l) {
  const int tile = tile_size(l.n_tokens, kTileTokens);
  const int64_t n_blocks = l.wide.n_blocks, token_bytes = n_blocks * sizeof(Inputs);
  Scratch* tiles = &program.scratch;
  tiles->reserve(l.n_tokens * token_bytes);
  program.add(ceil_div(l.n_tokens, tile), [=](int64_t index) {
    const int first = index * tile, end = std::min(l.n_tokens, first + tile);
    Inputs* to = tiles->as<Inputs>() + first * n_blocks;
    for (int i = 0; i < l.n_inputs; i += kBlockInputs) {
      const float* scales = l.input_scales ? l.input_scales + i : nullptr;
      for (int token = first; token < end; ++token) {
        *to++ = round_block(l.x.at<float>(token) + i, scales, l.n_inputs - i);
      }
    }
  });
  const auto multiply_panel = [=](int panel, int token, int n_tokens) {
    const Inputs* x = tiles->as<Inputs>() + token * n_blocks;
    l.with_panel<BFloat16>(panel, [&](const auto* w) {
      across_panel<kTileTokens>(n_tokens, [&](auto count, auto n_vectors, int lane) {
        multiply<count, n_vectors>(l, x, w, lane, token, panel);
      });
    });
  };
  add_panels(program, l, tile, token_bytes, n_blocks * kWideRecordBytes, multiply_panel);
}

}  // namespace kvext::cpu
