// The vector type that the kernels are written over. Each instruction set's header supplies Vec,
// `fma`, the conversions of narrow types, `dot` (an fma on pairs of 16-bit integers) and `sums`
// (the sum of the lanes of each of four vectors). Everything else is here.
// All of it has internal linkage, so the linker cannot mix up the builds for different sets.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>

#include "cpu/kernels.h"

namespace kvext::cpu {
namespace {

enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};
using Vec4 = float __attribute__((vector_size(16)));

}  // namespace
}  // namespace kvext::cpu

#include KVEXT_SIMD_HEADER

// Register tiles only stay in registers if their loops are unrolled.
#define KVEXT_UNROLL _Pragma("GCC unroll 16")

namespace kvext::cpu {
namespace {

using Bits = uint32_t __attribute__((vector_size(sizeof(Vec))));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.44269504089f;
// Adding this to a float leaves the nearest integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

inline Vec splat(float x) { return x - Vec{}; }

// Both return `a` where it is NaN.
inline Vec max(Vec a, Vec b) { return b > a ? b : a; }
inline Vec min(Vec a, Vec b) { return b < a ? b : a; }

inline float sum(Vec v) { return sums(v, Vec{}, Vec{}, Vec{})[0]; }

inline float largest(Vec v) {
  Vec4 quarters[kLanes / 4];
  std::memcpy(quarters, &v, sizeof v);
  Vec4 best = quarters[0];
  for (Vec4 quarter : quarters) best = quarter > best ? quarter : best;
  return std::max(std::max(best[0], best[1]), std::max(best[2], best[3]));
}

inline Vec load(const float* p) {
  Vec v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

inline void store(float* p, Vec v) { std::memcpy(p, &v, sizeof v); }

// This saturates, because one infinite key would turn its whole row into NaN.
inline void store(Half* p, Vec v) { store_in_range(p, min(max(v, splat(-65504)), splat(65504))); }

inline void store(BFloat16* p, Vec v) {
  using Narrow = uint16_t __attribute__((vector_size(sizeof(Vec) / 2)));
  const Bits bits = Bits(v), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const Narrow narrow = __builtin_convertvector(v != v ? Bits{} + 0x7fc0 : rounded, Narrow);
  std::memcpy(p, &narrow, sizeof narrow);
}

// Rounds to the nearest integer, which must fit in int8.
inline void store(int8_t* p, Vec v) {
  using Narrow = int8_t __attribute__((vector_size(kLanes)));
  const Narrow narrow = __builtin_convertvector(Ints(v + kRounder), Narrow);
  std::memcpy(p, &narrow, sizeof narrow);
}

// These two touch only the first `n` elements; lanes beyond them load as zero.
template <class T>
inline Vec load(const T* p, int n) {
  if (__builtin_expect(n >= kLanes, 1)) return load(p);
  T padded[kLanes] = {};
  for (int i = 0; i < kLanes; ++i) {
    if (i < n) padded[i] = p[i];
  }
  return load(padded);
}

template <class T>
inline void store(T* p, Vec v, int n) {
  if (__builtin_expect(n >= kLanes, 1)) return store(p, v);
  T padded[kLanes];
  store(padded, v);
  for (int i = 0; i < kLanes; ++i) {
    if (i < n) p[i] = padded[i];
  }
}

template <class To, class From>
inline void convert(To* to, const From* from, int n) {
  for (int i = 0; i < n; i += kLanes) store(to + i, load(from + i, n - i), n - i);
}

// Returns 2^x with a relative error of 2e-7, for x up to 127. Below -100 it returns exactly 0, so
// that no product with it is subnormal, which would be slow.
inline Vec exp2(Vec x) {
  const Vec shifted = x + kRounder, fraction = x - (shifted - kRounder);
  Vec series = splat(1.5403530e-4f);  // (ln 2)^n / n!
  for (float term : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.0f}) {
    series = fma(series, fraction, splat(term));
  }
  return x < -100.0f ? Vec{} : series * Vec((Bits(shifted) + 127) << 23);
}

inline Vec times_sigmoid(Vec x, Vec of) { return x / (1.0f + exp2(min(of * -kLog2E, splat(126)))); }

// Near 0 the quotient would lose its leading digits, so there this takes Taylor's series.
inline Vec tanh(Vec x) {
  const Vec square = x * x, power = exp2(min(x * (2 * kLog2E), splat(60)));
  Vec series = splat(62.0f / 2835);
  for (float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) {
    series = fma(series, square, splat(term));
  }
  return square < 0.09f ? x * series : (power - 1.0f) / (power + 1.0f);
}

// Calls `body` with a value of the element type.
template <class Body>
inline void with_type(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat16) return body(Half{});
  if (dtype == Dtype::kBFloat16) return body(BFloat16{});
  body(float{});
}

// Like `with_type`, but for K and V, which may also be int8.
template <class Body>
inline void with_page_type(Dtype dtype, Body body) {
  dtype == Dtype::kInt8 ? body(int8_t{}) : with_type(dtype, body);
}

// Calls `body` with min(n, kMost) as a compile-time constant.
template <int kMost, class Body>
inline void with_count(int n, Body body) {
  if constexpr (kMost > 1) {
    if (n < kMost) return with_count<kMost - 1>(n, body);
  }
  body(std::integral_constant<int, kMost>{});
}

}  // namespace
}  // namespace kvext::cpu
