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

// `n` is how many inputs are left, from `first` on.
__attribute__((always_inline)) inline void round_block(Inputs& in, const Product& l, int token,
                                                       int first, int n) {
  const float* x = l.x_of(token) + first;
  Vec values[kBlockInputs / kLanes], tops{}, nan_unless_finite{};
  KVEXT_UNROLL
  for (int i = 0; i < kBlockInputs; i += kLanes) {
    Vec& value = values[i / kLanes] = i < n ? load(x + i, n - i) : Vec{};
    if (l.input_scales && i < n) value *= load(l.input_scales + first + i, n - i);
    tops = max(tops, max(value, -value)), nan_unless_finite += value * 0.0f;
  }
  const float top = largest(tops), inverse = top > 1e-30f ? 32767 / top : 0;
  using Four = uint32_t __attribute__((vector_size(16)));
  Four whole[kBlockInputs / 4];
  Vec halves[2] = {};
  KVEXT_UNROLL
  for (int i = 0; i < kBlockInputs; i += kLanes) {
    const Vec shifted = values[i / kLanes] * inverse + kRounder;
    std::memcpy(whole + i / 4, &shifted, sizeof shifted);
    halves[i / (kBlockInputs / 2)] += shifted - kRounder;
  }
  const Vec4 all = sums(halves[0], halves[1], nan_unless_finite, Vec{});
  KVEXT_UNROLL
  for (int pair = 0; pair < kBlockPairs; pair += 4) {
    const Four* low = whole + first_of_pair(pair) / 4;
    const Four pairs = (low[0] & 0xffff) | low[1] << 16;
    std::memcpy(in.pairs + pair, &pairs, sizeof pairs);
  }
  in.scale = top / 32767 + all[2];  // NaN if an input is not finite
  const int32_t low = all[2] == 0 ? int32_t(all[0]) : 0, high = all[2] == 0 ? int32_t(all[1]) : 0;
  for (int part = 0; part < 2; ++part) {
    const Blocks& blocks = part ? l.rest : l.first;
    const int zero = blocks.zero();
    in.starts[part][0] = -zero * (blocks.is_halved ? low : low + high);
    in.starts[part][1] = -zero * high;
  }
}

void round_tile(const Product& p, char* tile, int first_token, int n_tokens) {
  const Product l = p;  // a copy, which the stores cannot change
  Inputs* to = reinterpret_cast<Inputs*>(tile);
  for (int i = 0; i < l.n_inputs; i += kBlockInputs) {
    const int n = l.n_inputs - i;
    for (int token = first_token; token < first_token + n_tokens; ++token, ++to) {
      n >= kBlockInputs ? round_block(*to, l, token, i, kBlockInputs)
                        : round_block(*to, l, token, i, n);
    }
  }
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

// Adds to `sums` the products of a tile of tokens and some blocks of part of a panel. Each step of
// the loop covers a block, or half of one if the groups have 16 inputs. `part` is 0 for the
// matrix's first panels, and 1 for the rest.
template <int kTokens, int kVectors, class C, Kind kKind>
__attribute__((always_inline)) inline void add_blocks(Vec* __restrict sums, const Blocks& w,
                                                      int part, const Inputs* x, const char* panel,
                                                      int lane, int first_block, int end_block) {
  // The inner loop takes a run of pairs that ends on a word boundary. That is half a block if a
  // code has an even number of bits, and otherwise a whole block.
  constexpr int kRunPairs = C::kBits % 2 ? kBlockPairs : kBlockPairs / 2,
                kRunBytes = kRunPairs * C::kBits * 8;
  const int halved = kKind != Kind::kGroupsOf32 && w.is_halved;
  const int in_record = kKind == Kind::kGroupsOf32 ? 0 : (1 << (w.record_shift + halved)) - 1;
  const char* record = panel + w.record(first_block);
  const char* run = (first_block << halved & in_record) ? panel + w.words(first_block) : record;
  for (int step = first_block << halved; step < end_block << halved; ++step) {
    if ((step & in_record) == 0) record = run, run += w.words_at;
    const int half = step & halved;
    const Inputs* in = x + (step >> halved) * kTokens;
    Vec scales[kVectors];
    with_type(w.scale_type, [&](auto t) {
      const auto* row = reinterpret_cast<const decltype(t)*>(record) + half * kPanelWidth;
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
      asm("" : "+r"(in));  // makes the compiler reload `starts`, not hold it in registers
    }
    KVEXT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      // An offset's effect on a dot product is that of the codes' zero, times offset / zero.
      const Vec offset =
          kKind == Kind::kWithOffsets ? load(offsets + lane + v * kLanes) / float{C::kZero} : Vec{};
      KVEXT_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        Vec product = __builtin_convertvector(dots[t][v], Vec), &total = sums[t * kVectors + v];
        if constexpr (kKind == Kind::kWithOffsets) {
          product =
              fma(offset, __builtin_convertvector(in[t].starts[part][half] + Ints{}, Vec), product);
        }
        total = fma(product, scales[v] * in[t].scale, total);
      }
    }
    // Keep the sums in memory, which frees the registers for the inner loop.
    asm("" : "+m"(*reinterpret_cast<Vec(*)[kTokens * kVectors]>(sums)));
  }
}

template <int kTokens, class C, Kind kKind>
__attribute__((noinline)) void multiply(const Product& p, const Inputs* x, const Pass& pass) {
  constexpr int kVectors = vectors_for(kTokens, kTileTokens);
  const Blocks w = p.blocks_of(pass.first_panel);
  const int part = pass.first_panel >= p.first.n_panels;
  const auto add = [&](Vec* sums, const char* panel, int lane, int begin,
                       int end) __attribute__((always_inline)) {
    add_blocks<kTokens, kVectors, C, kKind>(sums, w, part, x, panel, lane, begin, end);
  };
  multiply_in_turns<kTokens, kVectors>(p, pass, p.n_blocks(), add, [](Vec*) {});
}

template <int kTokens, class C>
auto multiply_for(const Blocks& w) {
  if constexpr (C::kIsFloat) {
    return multiply<kTokens, C, Kind::kGroupsOf32>;
  } else {
    if (w.offsets_at) return multiply<kTokens, C, Kind::kWithOffsets>;
    if (!w.is_halved && !w.record_shift) return multiply<kTokens, C, Kind::kGroupsOf32>;
    return multiply<kTokens, C, Kind::kAnyGroups>;
  }
}

}  // namespace

template <>
void add_vector_stages<kInstructionSet>(Program& program, const BlockLinear& l) {
  const auto run_pass = [](const Product& p, char* tile, const Pass& pass) {
    const Inputs* x = reinterpret_cast<Inputs*>(tile);
    const Blocks& w = pass.first_panel < p.first.n_panels ? p.first : p.rest;
    w.with_codes([&](auto codes) {
      with_count<kTileTokens>(pass.n_tokens,
                              [&](auto n) { multiply_for<n, decltype(codes)>(w)(p, x, pass); });
    });
  };
  add_products(program, l, kTileTokens, l.n_blocks() * sizeof(Inputs), true, round_tile, run_pass);
}

}  // namespace kvext::cpu
