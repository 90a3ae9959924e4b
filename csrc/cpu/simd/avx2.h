// AVX2 with FMA and F16C: 16 registers of 8 floats.
#pragma once

#include <immintrin.h>

namespace kvext::cpu {
namespace {

#ifdef __AVXVNNI__
constexpr InstructionSet kInstructionSet = InstructionSet::kAvx2Vnni;
#else
constexpr InstructionSet kInstructionSet = InstructionSet::kAvx2;
#endif
constexpr int kLanes = 8, kRegisters = 16;
using Vec = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline __m128i load_halves(const void* p) {
  return _mm_loadu_si128(static_cast<const __m128i*>(p));
}

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec load(const Half* p) { return _mm256_cvtph_ps(load_halves(p)); }

inline Vec load(const BFloat16* p) {
  return Vec(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_halves(p)), 16));
}

inline Vec load(const int8_t* p) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(p)));
}

inline void store_in_range(Half* p, Vec v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

inline Ints dot(Ints a, Ints b, Ints c) {
#ifdef __AVXVNNI__
  c = Ints(_mm256_dpwssd_avx_epi32(__m256i(c), __m256i(a), __m256i(b)));
#else
  c += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#endif
  asm("" : "+x"(c));  // without this, GCC reorders these sums and runs out of registers
  return c;
}

// Replaces each byte of `indices` with that entry of a 16-byte table.
inline Ints from_table(const uint8_t* table, Ints indices) {
  return Ints(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_halves(table)), __m256i(indices)));
}

inline Vec4 sums(Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  const Vec cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  const Vec abcd = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
  return _mm256_castps256_ps128(abcd) + _mm256_extractf128_ps(abcd, 1);
}

}  // namespace
}  // namespace kvext::cpu
