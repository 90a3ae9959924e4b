// The layout of quantised weights. A record is one panel's 32 outputs by a block of 32 inputs:
// rows of one 32-bit word for each output, then a scale for each output.
//   weight = (code - kZero) * scale * the input's own scale
// A word's two halves hold codes of inputs 4 apart, so one shift and mask makes a pair of 16-bit
// integers to multiply. Four-bit words are then just the codes in input order, low bits first.
#pragma once

#include "cpu/simd/simd.h"

namespace kvext::cpu {
namespace {

constexpr int kBlockPairs = kBlockInputs / 2;

// The input in a pair's low half. The one in its high half is 4 later.
constexpr int first_of_pair(int pair) { return pair / 4 * 8 + pair % 4; }

template <int kCodeBits, class Scale>
struct Record {
  static constexpr int kBits = kCodeBits, kZero = 1 << (kBits - 1), kWordPairs = 16 / kBits;

  uint32_t words[kBlockPairs / kWordPairs][kPanelWidth];
  Scale scales[kPanelWidth];
};

// Calls `body` with the first record of a panel. The record's size tells its kind.
template <class Body>
inline void with_panel(const Blocks& b, int64_t panel, Body body) {
  const auto call = [&](auto* records) { body(records + panel * b.n_blocks); };
  if (b.record_bytes == kWideRecordBytes) return call(static_cast<Record<8, BFloat16>*>(b.data));
  if (b.record_bytes == kNarrowRecordBytes) return call(static_cast<Record<4, BFloat16>*>(b.data));
  call(static_cast<Record<4, float>*>(b.data));
}

static_assert(sizeof(Record<8, BFloat16>) == kWideRecordBytes);
static_assert(sizeof(Record<4, BFloat16>) == kNarrowRecordBytes);
static_assert(sizeof(Record<4, float>) == kExportedRecordBytes);

// Adding it to a float leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

}  // namespace
}  // namespace kvext::cpu
