// Quantises a matrix into blocks (see blocks.h). For each output's 32 weights it tries a range of
// scales, each rounded as it would be stored, and keeps the one with the least squared error.
// Saved generators hold K/V that was computed with this rounding, so a change to it would make them
// stale.
//   weights       [n_outputs, n_inputs]
//   input_scales  [n_inputs], which the weights are divided by first
// Bound by arithmetic. Each lane is an output, so nothing is summed across lanes.
#include "cpu/simd/simd.h"
#include "cpu/transpose.h"

namespace kvext::cpu {
namespace {

constexpr int kTries = 16;

template <int kZero>
inline Vec nearest_code(Vec weight, Vec inverse) {
  return min(max(weight * inverse, splat(-kZero)), splat(kZero - 1)) + kRounder - kRounder;
}

inline Vec inverse_of(Vec scale) { return max(scale, -scale) > 1e-36f ? 1.0f / scale : Vec{}; }

// Returns the squared error of a block under one scale. A code is clamped only at the ends of its
// range that this scale can pass.
template <int kZero, bool kClampsLow, bool kClampsHigh>
inline Vec error_of(const Vec* weights, Vec scale, Vec inverse) {
  const Ints lowest = Ints(splat(kRounder - kZero)), highest = Ints(splat(kRounder + (kZero - 1)));
  Vec errors[4] = {};
  _Pragma("GCC unroll 32") for (int i = 0; i < kBlockInputs; ++i) {
    // These floats are positive, so they can be compared as integers. That leaves the
    // floating-point units free.
    Ints shifted = Ints(fma(weights[i], inverse, splat(kRounder)));
    if (kClampsLow) shifted = shifted < lowest ? lowest : shifted;
    if (kClampsHigh) shifted = shifted > highest ? highest : shifted;
    const Vec miss = fma(Vec(shifted) - kRounder, -scale, weights[i]);
    errors[i % 4] = fma(miss, miss, errors[i % 4]);
  }
  return (errors[0] + errors[1]) + (errors[2] + errors[3]);
}

// Quantises one block of kLanes outputs. `words` and `scales` point to the first output's.
template <class R>
void quantize_lanes(const Vec* weights, char* words, BFloat16* scales) {
  Vec extreme{}, largest_size{}, nan_unless_finite{};
  for (int i = 0; i < kBlockInputs; ++i) {
    const Vec size = Vec(Bits(weights[i]) & 0x7fffffff);
    extreme = size > largest_size ? weights[i] : extreme;
    largest_size = max(largest_size, size);
    nan_unless_finite += weights[i] * 0.0f;
  }
  // Codes reach one step further below zero than above, so the scale's sign maps the weight of the
  // largest magnitude to the negative side.
  constexpr float kStep = R::kBits == 4   ? 0.17f
                          : R::kBits == 8 ? 0.7f
                                          : 0.055f * (R::kBits - 1),
                  kWidest = R::kZero + 1.1f;
  Vec least = splat(kInfinity), best = extreme / -float(R::kZero);
  Vec candidates[kTries], inverses[kTries];  // computed first, so that the divisions overlap
  for (int attempt = 0; attempt < kTries; ++attempt) {
    store(scales, extreme / (attempt * kStep - kWidest));
    candidates[attempt] = load(scales);
    inverses[attempt] = inverse_of(candidates[attempt]);
  }
  for (int attempt = 0; attempt < kTries; ++attempt) {
    const Vec scale = candidates[attempt], inverse = inverses[attempt];
    // This is the most that a weight can be, in units of the rounded scale. The factor 1.004
    // allows for rounding the scale to bfloat16.
    const float reach = (kWidest - attempt * kStep) * 1.004f;
    const Vec error =
        reach >= R::kZero + 0.5f   ? error_of<R::kZero, true, true>(weights, scale, inverse)
        : reach >= R::kZero - 0.5f ? error_of<R::kZero, false, true>(weights, scale, inverse)
                                   : error_of<R::kZero, false, false>(weights, scale, inverse);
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

template <class T>
void quantize_block(const Quantize& q, int64_t panel, int block) {
  const int first = block * kBlockInputs, n_inputs = std::min(kBlockInputs, q.n_inputs - first);
  T stored[kBlockInputs * kPanelWidth];
  prefetch_next_panel<T>(q, panel, first);
  transpose_block(stored, q, panel, first);
  float inverses[kBlockInputs];
  for (int i = 0; i < n_inputs; ++i) inverses[i] = 1 / q.input_scales[first + i];
  for (int lane = 0; lane < kPanelWidth; lane += kLanes) {
    Vec weights[kBlockInputs];
    for (int i = 0; i < kBlockInputs; ++i) {
      weights[i] = i < n_inputs ? load(stored + i * kPanelWidth + lane) * inverses[i] : Vec{};
    }
    char* words = q.blocks.panel(panel) + q.blocks.words(block) + lane * sizeof(uint32_t);
    auto* scales = reinterpret_cast<BFloat16*>(q.blocks.panel(panel) + q.blocks.scales(block, 0));
    q.blocks.with_codes([&](auto codes) {
      if constexpr (!codes.kIsFloat) quantize_lanes<decltype(codes)>(weights, words, scales + lane);
    });
  }
}

constexpr int kTaskInputs = 512;

// Sums the squares of `n` inputs' weights over all the outputs. It adds the outputs in sixteens,
// and those sums in sixteens, which keeps the rounding error small.
template <class T>
void sum_squares(const SumSquares& s, int first, int n) {
  constexpr int kFew = 16;
  Vec totals[kTaskInputs / kLanes] = {};
  for (int begin = 0; begin < s.n_outputs; begin += kFew * kFew) {
    Vec subtotals[kTaskInputs / kLanes] = {};
    for (int from = begin; from < std::min(s.n_outputs, begin + kFew * kFew); from += kFew) {
      for (int i = 0; i < n; i += kLanes) {
        Vec squares{};
        for (int output = from; output < std::min(s.n_outputs, from + kFew); ++output) {
          const Vec weight = load(s.weights.at<const T>(output) + first + i, n - i);
          squares = fma(weight, weight, squares);
        }
        subtotals[i / kLanes] += squares;
      }
    }
    for (int v = 0; v < kTaskInputs / kLanes; ++v) totals[v] += subtotals[v];
  }
  std::memcpy(s.sums + first, totals, n * sizeof(float));
}

}  // namespace

template <>
void add_vector_stages<kInstructionSet>(Program& program, const Quantize& q) {
  program.add(q.blocks.n_panels, [=](int64_t panel) {
    with_type(q.weights.dtype, [&](auto t) {
      for (int block = 0; block < ceil_div(q.n_inputs, kBlockInputs); ++block) {
        quantize_block<decltype(t)>(q, panel, block);
      }
    });
  });
}

template <>
void add_vector_stages<kInstructionSet>(Program& program, const SumSquares& s) {
  program.add(ceil_div(s.n_inputs, kTaskInputs), [=](int64_t task) {
    const int first = task * kTaskInputs, n = std::min(kTaskInputs, s.n_inputs - first);
    with_type(s.weights.dtype, [&](auto t) { sum_squares<decltype(t)>(s, first, n); });
  });
}

}  // namespace kvext::cpu
