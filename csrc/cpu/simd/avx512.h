// AVX-512: 32 registers of 16 floats.
#pragma once

#include <immintrin.h>

namespace kvext::cpu {
namespace {

#ifdef __AVX512VNNI__
constexpr InstructionSet kInstructionSet = InstructionSet::kAvx512Vnni;
#else
constexpr InstructionSet kInstructionSet = InstructionSet::kAvx512;
#endif
constexpr int kLanes = 16, kRegisters = 32;
using Vec = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

// The masked intrinsics with this mask compile to the same code as the unmasked ones. Those have an
// undefined operand, which GCC 12 warns about.
constexpr __mmask16 kAll = 0xffff;

inline __m256i load_halves(const void* p) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(p));
}

inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec load(const Half* p) { return _mm512_maskz_cvtph_ps(kAll, load_halves(p)); }

inline Vec load(const BFloat16* p) {
  return Vec(_mm512_maskz_slli_epi32(kAll, _mm512_maskz_cvtepu16_epi32(kAll, load_halves(p)), 16));
}

inline Vec load(const int8_t* p) {
  const __m128i codes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(p));
  return _mm512_maskz_cvtepi32_ps(kAll, _mm512_maskz_cvtepi8_epi32(kAll, codes));
}

inline void store_in_range(Half* p, Vec v) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p),
                      _mm512_maskz_cvtps_ph(kAll, v, _MM_FROUND_TO_NEAREST_INT));
}

inline Ints dot(Ints a, Ints b, Ints c) {
#ifdef __AVX512VNNI__
  c = Ints(_mm512_dpwssd_epi32(__m512i(c), __m512i(a), __m512i(b)));
#else
  c += Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#endif
  asm("" : "+v"(c));  // without this, GCC reorders these sums and runs out of registers
  return c;
}

// Replaces each byte of `indices` with that entry of a 16-byte table.
inline Ints from_table(const uint8_t* table, Ints indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return Ints(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(kAll, entries), __m512i(indices)));
}

inline Vec4 sums(Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = _mm512_maskz_unpacklo_ps(kAll, a, b) + _mm512_maskz_unpackhi_ps(kAll, a, b);
  const Vec cd = _mm512_maskz_unpacklo_ps(kAll, c, d) + _mm512_maskz_unpackhi_ps(kAll, c, d);
  const Vec abcd =
      _mm512_maskz_shuffle_ps(kAll, ab, cd, 0x44) + _mm512_maskz_shuffle_ps(kAll, ab, cd, 0xee);
  const __m256 half = _mm512_extractf32x8_ps(abcd, 0) + _mm512_extractf32x8_ps(abcd, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

}  // namespace
}  // namespace kvext::cpu
