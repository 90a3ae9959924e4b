// out = x W^T + bias, for quantised W (see blocks.h), by integer dot products.
// Each block of x is rounded to 16-bit integers. Eight bits would cost as much accuracy as the
// weights' own rounding, and would let a difference in x's last bit grow into an error of that
// size.
// With a few tokens it is bound by memory, and reads each weight once. With many it is bound by
// arithmetic. A token's result is the same whatever else is in the step.
#include <array>

#include "cpu/panels.h"

namespace kvext::cpu {
namespace {

constexpr int kTileTokens = kRegisters == 32 ? 8 : 4;

// One token's block of inputs. A tile is [n_blocks, its tokens] of these.
struct Inputs {
  uint32_t pairs[kBlockPairs];
  float scale;
  // Where each dot product starts: minus the codes' zero times the sum of the inputs. The first
  // index is 0 for the matrix's first panels and 1 for the rest. The second is the group within the
  // block.
  int32_t starts[2][2];
};

Inputs round_block(const Product& l, int token, int first) {
  const float* x = l.x_of(token) + first;
  const int n = l.n_inputs - first;
  Vec values[kBlockInputs / kLanes], tops{}, nan_unless_finite{};
  for (int i = 0; i < kBlockInputs; i += kLanes) {
    Vec& value = values[i / kLanes] = i < n ? load(x + i, n - i) : Vec{};
    if (l.input_scales && i < n) value *= load(l.input_scales + first + i, n - i);
    tops = max(tops, max(value, -value)), nan_unless_finite += value * 0.0f;
  }
  const float top = largest(tops), inverse = top > 1e-30f ? 32767 / top : 0;
  uint32_t whole[kBlockInputs];
  Vec halves[2] = {};
  KVEXT_UNROLL
  for (int i = 0; i < kBlockInputs; i += kLanes) {
    const Vec shifted = values[i / kLanes] * inverse + kRounder;
    std::memcpy(whole + i, &shifted, sizeof shifted);
    halves[i / (kBlockInputs / 2)] += shifted - kRounder;
  }
  const Vec4 all = sums(halves[0], halves[1], nan_unless_finite, Vec{});
  Inputs in;
  KVEXT_UNROLL
  for (int pair = 0; pair < kBlockPairs; ++pair) {
    in.pairs[pair] = (whole[first_of_pair(pair)] & 0xffff) | whole[first_of_pair(pair) + 4] << 16;
  }
  in.scale = top / 32767 + all[2];  // NaN if an input is not finite
  const int32_t low = all[2] == 0 ? int32_t(all[0]) : 0, high = all[2] == 0 ? int32_t(all[1]) : 0;
  for (int part = 0; part < 2; ++part) {
    const Blocks& blocks = part ? l.rest : l.first;
    const int zero = blocks.zero();
    in.starts[part][0] = -zero * (blocks.is_halved ? low : low + high);
    in.starts[part][1] = -zero * high;
  }
  return in;
}

constexpr auto kFloatNumbers = [] {
  std::array<uint8_t, 16> numbers{};
  for (int code = 0; code < 16; ++code) numbers[code] = FloatCodes::number(code);
  return numbers;
}();

// Returns the codes of a pair of inputs, for one vector of outputs. `words` points to those
// outputs' words in the first row.
template <class C>
inline Ints codes_of(const char* words, int pair) {
  using Halves16 = uint16_t __attribute__((vector_size(sizeof(Vec))));
  const auto halves = [&](int row) {
    Halves16 loaded;
    std::memcpy(&loaded, words + row * kRowBytes, sizeof loaded);
    return loaded;
  };
  const int row = pair * C::kBits / 16, shift = pair * C::kBits % 16;
  Halves16 codes = halves(row) >> shift;
  if (shift + C::kBits > 16) codes |= halves(row + 1) << (16 - shift);
  const Ints own = Ints(shift + C::kBits == 16 ? codes : codes & ((1 << C::kBits) - 1));
  return C::kIsFloat ? from_table(kFloatNumbers.data(), own) : own;
}

// The loop is compiled once for each of these, because a branch in it makes GCC spill the sums.
enum class Kind { kGroupsOf32, kAnyGroups, kWithOffsets };

// Multiplies a tile of tokens by part of a panel. Each step of the loop covers a block, or half of
// one if the groups have 16 inputs.
template <int kTokens, int kVectors, class C, Kind kKind>
__attribute__((noinline)) void multiply(const Product& l, const Inputs* x, int lane,
                                        int first_token, int panel) {
  // The inner loop takes a run of pairs that ends on a word boundary. That is half a block if a
  // code has an even number of bits, and otherwise a whole block.
  constexpr int kRunPairs = C::kBits % 2 ? kBlockPairs : kBlockPairs / 2,
                kRunBytes = kRunPairs * C::kBits * 8;
  const Blocks w = l.blocks_of(panel);
  const int halved = kKind != Kind::kGroupsOf32 && w.is_halved, n_steps = l.n_blocks() << halved;
  const int in_record = kKind == Kind::kGroupsOf32 ? 0 : (1 << (w.record_shift + halved)) - 1;
  const int part = panel >= l.first.n_panels;
  const char *run = l.records_of(panel), *record = run;
  Vec totals[kTokens * kVectors] = {};
  for (int step = 0; step < n_steps; ++step) {
    if ((step & in_record) == 0) record = run, run += w.words_at;
    const int half = step & halved;
    const Inputs* in = x + (step >> halved) * kTokens;
    Vec scales[kVectors];
    with_type(w.scale_type, [&](auto t) {
      const auto* row = reinterpret_cast<const decltype(t)*>(record) + half * kPanelWidth;
      prefetch_ahead<kPanelWidth * sizeof t>(row);
      KVEXT_UNROLL
      for (int v = 0; v < kVectors; ++v) scales[v] = load(row + lane + v * kLanes);
    });
    Ints dots[kTokens][kVectors];
    KVEXT_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      KVEXT_UNROLL
      for (int v = 0; v < kVectors; ++v) dots[t][v] = in[t].starts[part][half] + Ints{};
    }
    const int64_t begin = half * kBlockPairs / 2, end = begin + (kBlockPairs >> halved);
    _Pragma("GCC unroll 1") for (int64_t first = begin; first < end; first += kRunPairs) {
      prefetch_ahead<kRunBytes>(run);
      KVEXT_UNROLL
      for (int j = 0; j < kRunPairs; ++j) {
        Ints codes[kVectors];
        KVEXT_UNROLL
        for (int v = 0; v < kVectors; ++v) codes[v] = codes_of<C>(run + (lane + v * kLanes) * 4, j);
        KVEXT_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const Ints pair = Ints(in[t].pairs[first + j] + Bits{});
          KVEXT_UNROLL
          for (int v = 0; v < kVectors; ++v) dots[t][v] = dot(codes[v], pair, dots[t][v]);
        }
      }
      run += kRunBytes;
    }
    const Half* offsets = reinterpret_cast<const Half*>(record + w.offsets_at) + half * kPanelWidth;
    if constexpr (kKind == Kind::kWithOffsets) {
      prefetch_ahead<kPanelWidth * sizeof(Half)>(offsets);
      asm("" : "+r"(in));  // makes the compiler reload `starts`, not hold it in registers
    }
    KVEXT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      // An offset's effect on a dot product is that of the codes' zero, times offset / zero.
      const Vec offset =
          kKind == Kind::kWithOffsets ? load(offsets + lane + v * kLanes) / float{C::kZero} : Vec{};
      KVEXT_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        Vec product = __builtin_convertvector(dots[t][v], Vec), &total = totals[t * kVectors + v];
        if constexpr (kKind == Kind::kWithOffsets) {
          product =
              fma(offset, __builtin_convertvector(in[t].starts[part][half] + Ints{}, Vec), product);
        }
        total = fma(product, scales[v] * in[t].scale, total);
      }
    }
    // Keep a tile's totals in memory, which frees the registers for the inner loop.
    if (kTokens > 1) asm("" : "+m"(totals));
  }
  store_outputs(l, totals, kTokens, kVectors, first_token, panel * kPanelWidth + lane);
}

template <int kTokens, int kVectors, class C>
auto multiply_for(const Blocks& w) {
  if constexpr (C::kIsFloat) {
    return multiply<kTokens, kVectors, C, Kind::kGroupsOf32>;
  } else {
    if (w.offsets_at) return multiply<kTokens, kVectors, C, Kind::kWithOffsets>;
    if (!w.is_halved && !w.record_shift) return multiply<kTokens, kVectors, C, Kind::kGroupsOf32>;
    return multiply<kTokens, kVectors, C, Kind::kAnyGroups>;
  }
}

}  // namespace

template <>
void add_vector_stages<kInstructionSet>(Program& program, const BlockLinear& l) {
  const auto round_tile = [](const Product& p, char* tile, int first, int n_tokens) {
    Inputs* to = reinterpret_cast<Inputs*>(tile);
    for (int i = 0; i < p.n_inputs; i += kBlockInputs) {
      for (int token = first; token < first + n_tokens; ++token) *to++ = round_block(p, token, i);
    }
  };
  const auto multiply_panel = [](const Product& p, char* tile, int panel, int token, int n_tokens) {
    const Inputs* x = reinterpret_cast<Inputs*>(tile);
    const Blocks w = p.blocks_of(panel);
    w.with_codes([&](auto codes) {
      across_panel<kTileTokens>(n_tokens, [&](auto count, auto n_vectors, int lane) {
        multiply_for<count, n_vectors, decltype(codes)>(w)(p, x, lane, token, panel);
      });
    });
  };
  const int64_t n_blocks = l.n_blocks();
  add_products(program, l, kTileTokens, n_blocks * sizeof(Inputs), n_blocks * 8 * kRowBytes, true,
               round_tile, multiply_panel);
}

}  // namespace kvext::cpu
