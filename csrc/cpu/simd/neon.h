// NEON, as every 64-bit Arm processor has it: 32 registers of 4 floats.
#pragma once

#include <arm_neon.h>

namespace kvext::cpu {
namespace {

constexpr InstructionSet kInstructionSet = InstructionSet::kNeon;
constexpr int kLanes = 4, kRegisters = 32;
using Vec = Vec4;
using Ints = int32_t __attribute__((vector_size(16)));

inline uint16x4_t load_halves(const void* p) {
  uint16x4_t halves;
  std::memcpy(&halves, p, sizeof halves);
  return halves;
}

inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec load(const Half* p) { return vcvt_f32_f16(vreinterpret_f16_u16(load_halves(p))); }
inline Vec load(const BFloat16* p) { return Vec(vshll_n_u16(load_halves(p), 16)); }

inline Vec load(const int8_t* p) {
  int32_t four;
  std::memcpy(&four, p, sizeof four);
  const int16x8_t widened = vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four)));
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(widened)));
}

inline void store_in_range(Half* p, Vec v) {
  const float16x4_t halves = vcvt_f16_f32(v);
  std::memcpy(p, &halves, sizeof halves);
}

inline Ints dot(Ints a, Ints b, Ints c) {
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  c += vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
  asm("" : "+w"(c));  // without this, GCC reorders these sums and runs out of registers
  return c;
}

// Replaces each byte of `indices` with that entry of a 16-byte table.
inline Ints from_table(const uint8_t* table, Ints indices) {
  return Ints(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
}

inline Vec4 sums(Vec a, Vec b, Vec c, Vec d) {
  return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
}

}  // namespace
}  // namespace kvext::cpu
