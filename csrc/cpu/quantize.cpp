// Quantises panels of weights into blocks (see blocks.h). For each output's 32 weights it tries a
// range of scales, each rounded as it would be stored, and keeps the one with the least squared
// error.
//   panels        [n_panels, n_inputs, 32], as for `linear`
//   input_scales  [n_inputs], which the weights are divided by first
// Bound by arithmetic. Each lane is an output, so nothing is summed across lanes.
#include "cpu/simd/simd.h"

namespace kvext::cpu {
namespace {

constexpr int kTries = 16;

template <int kZero>
inline Vec nearest_code(Vec weight, Vec inverse) {
  return min(max(weight * inverse, splat(-kZero)), splat(kZero - 1)) + kRounder - kRounder;
}

inline Vec inverse_of(Vec scale) { return max(scale, -scale) > 1e-36f ? 1.0f / scale : Vec{}; }

// Quantises one block of kLanes outputs. `words` and `scales` point to the first output's.
template <class R>
void quantize_lanes(const Vec* weights, char* words, BFloat16* scales) {
  Vec extreme{}, nan_unless_finite{};
  for (int i = 0; i < kBlockInputs; ++i) {
    extreme = max(weights[i], -weights[i]) > max(extreme, -extreme) ? weights[i] : extreme;
    nan_unless_finite += weights[i] * 0.0f;
  }
  // Codes reach one step further below zero than above, so the scale's sign maps the weight of the
  // largest magnitude to the negative side.
  constexpr float kStep = R::kBits == 4   ? 0.17f
                          : R::kBits == 8 ? 0.7f
                                          : 0.055f * (R::kBits - 1),
                  kWidest = R::kZero + 1.1f;
  Vec least = splat(kInfinity), best = extreme / -float(R::kZero);
  for (int attempt = 0; attempt < kTries; ++attempt) {
    store(scales, extreme / (attempt * kStep - kWidest));
    const Vec scale = load(scales), inverse = inverse_of(scale);
    Vec errors[4] = {};
    KVEXT_UNROLL
    for (int i = 0; i < kBlockInputs; ++i) {
      const Vec miss = fma(nearest_code<R::kZero>(weights[i], inverse), -scale, weights[i]);
      errors[i % 4] = fma(miss, miss, errors[i % 4]);
    }
    const Vec error = (errors[0] + errors[1]) + (errors[2] + errors[3]);
    best = error < least ? scale : best, least = min(least, error);
  }
  store(scales, best + nan_unless_finite);  // a weight that is not finite makes its output NaN
  const Vec inverse = inverse_of(load(scales));
  const auto code = [&](int input) {
    const Vec shifted = nearest_code<R::kZero>(weights[input], inverse) + (kRounder + R::kZero);
    return Bits(shifted) & (2 * R::kZero - 1);
  };
  Bits rows[R::kBits] = {};
  KVEXT_UNROLL
  for (int pair = 0; pair < kBlockPairs; ++pair) {
    const int input = first_of_pair(pair), row = pair * R::kBits / 16, shift = pair * R::kBits % 16;
    const Bits low = code(input) << shift, high = code(input + 4) << shift;
    rows[row] |= (low & 0xffff) | high << 16;
    if (shift + R::kBits > 16) rows[row + 1] |= low >> 16 | (high & 0xffff0000);
  }
  for (int row = 0; row < R::kBits; ++row)
    std::memcpy(words + row * kRowBytes, rows + row, sizeof(Bits));
}

void quantize_block(const Quantize& q, int64_t panel, int block) {
  const int first = block * kBlockInputs;
  for (int lane = 0; lane < kPanelWidth; lane += kLanes) {
    Vec weights[kBlockInputs] = {};
    with_type(q.dtype, [&](auto t) {
      const auto* w = static_cast<const decltype(t)*>(q.panels) + panel * q.n_inputs * kPanelWidth;
      for (int i = first; i < std::min(q.n_inputs, first + kBlockInputs); ++i) {
        weights[i - first] = load(w + int64_t{i} * kPanelWidth + lane) * (1 / q.input_scales[i]);
      }
    });
    char* words = q.blocks.panel(panel) + q.blocks.words(block) + lane * sizeof(uint32_t);
    auto* scales = reinterpret_cast<BFloat16*>(q.blocks.panel(panel) + q.blocks.scales(block, 0));
    q.blocks.with_codes([&](auto codes) {
      if constexpr (!codes.kIsFloat) quantize_lanes<decltype(codes)>(weights, words, scales + lane);
    });
  }
}

}  // namespace

template <>
void add_vector_stages<kInstructionSet>(Program& program, const Quantize& q) {
  const int n_blocks = ceil_div(q.n_inputs, kBlockInputs);
  program.add_items(int64_t{q.blocks.n_panels} * n_blocks, kBlockInputs * kPanelWidth,
                    [=](int64_t item) { quantize_block(q, item / n_blocks, item % n_blocks); });
}

}  // namespace kvext::cpu
