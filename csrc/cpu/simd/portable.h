// The fallback, which uses only the compiler's vector extensions: SSE2 on x86-64, NEON on Arm.
#pragma once

#include <cstring>

namespace kvext::cpu {
namespace {

constexpr InstructionSet kInstructionSet = InstructionSet::kPortable;
constexpr int kLanes = 4, kRegisters = 16;
using Vec = Vec4;
using Ints = int32_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));
using Halves = uint16_t __attribute__((vector_size(8)));

inline Words load_halves(const void* p) {
  Halves halves;
  std::memcpy(&halves, p, sizeof halves);
  return __builtin_convertvector(halves, Words);
}

inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
inline Vec load(const BFloat16* p) { return Vec(load_halves(p) << 16); }

inline Vec load(const Half* p) {
  const Words bits = load_halves(p), magnitude = bits & 0x7fff;
  const Words rebiased = (magnitude << 13) + (112u << 23);
  // A subnormal is its mantissa in units of 2^-24, which is also the last place of 0.5.
  const Words subnormal = Words(Vec(magnitude | 0x3f000000) - 0.5f);
  const Words finite = magnitude < 0x400 ? subnormal : rebiased;
  return Vec((magnitude >= 0x7c00 ? rebiased | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}

inline Vec load(const int8_t* p) { return Vec{float(p[0]), float(p[1]), float(p[2]), float(p[3])}; }

inline void store_in_range(Half* p, Vec v) {
  const Words bits = Words(v), magnitude = bits & 0x7fffffff;
  const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = Words(Vec(magnitude) + 0.5f) & 0x7ff;
  const Words finite = magnitude < (113u << 23) ? subnormal : normal;
  const Words half = (magnitude > 0x7f800000 ? Words{} + 0x7e00 : finite) | (bits >> 16 & 0x8000);
  const Halves halves = __builtin_convertvector(half, Halves);
  std::memcpy(p, &halves, sizeof halves);
}

inline Ints dot(Ints a, Ints b, Ints c) {
  const auto low = [](Ints pairs) { return Ints(Words(pairs) << 16) >> 16; };
  return c + low(a) * low(b) + (a >> 16) * (b >> 16);
}

// Replaces each byte of `indices` with that entry of a 16-byte table.
inline Ints from_table(const uint8_t* table, Ints indices) {
  uint8_t bytes[sizeof indices];
  std::memcpy(bytes, &indices, sizeof bytes);
  for (uint8_t& byte : bytes) byte = table[byte];
  std::memcpy(&indices, bytes, sizeof bytes);
  return indices;
}

inline Vec4 sums(Vec a, Vec b, Vec c, Vec d) {
  const auto column = [&](int i) { return Vec4{a[i], b[i], c[i], d[i]}; };
  return (column(0) + column(1)) + (column(2) + column(3));
}

}  // namespace
}  // namespace kvext::cpu
