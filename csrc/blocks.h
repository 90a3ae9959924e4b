// The layout of quantised weights, on both devices. A record is one panel's 32 outputs by a block
// of 32 inputs: rows of one 32-bit word for each output, then a scale for each output.
//   weight = (code - kZero) * scale * the input's own scale
// A word's two halves hold codes of inputs 4 apart, so one shift and mask makes a pair of 16-bit
// integers to multiply. Four-bit words are then just the codes in input order, low bits first.
#pragma once

#include "paged.h"

namespace kvext {

constexpr int kPanelWidth = 32, kBlockInputs = 32, kBlockPairs = kBlockInputs / 2;

// The input in a pair's low half. The one in its high half is 4 later.
KVEXT_BOTH constexpr int first_of_pair(int pair) { return pair / 4 * 8 + pair % 4; }

template <int kCodeBits, class ScaleType>
struct Record {
  using Scale = ScaleType;
  static constexpr int kBits = kCodeBits, kZero = 1 << (kBits - 1), kWordPairs = 16 / kBits;

  uint32_t words[kBlockPairs / kWordPairs][kPanelWidth];
  Scale scales[kPanelWidth];

  // The codes of one of an output's pairs, each in the low bits of its half.
  KVEXT_BOTH static uint32_t codes(uint32_t word, int pair) {
    return word >> pair % kWordPairs * kBits & (2 * kZero - 1) * 0x10001u;
  }
};

constexpr int kWideRecordBytes = sizeof(Record<8, uint16_t>);
constexpr int kNarrowRecordBytes = sizeof(Record<4, uint16_t>);
constexpr int kExportedRecordBytes = sizeof(Record<4, float>);

// [n_panels, n_blocks] records. Their size tells their kind.
struct Blocks {
  void* data;
  int n_panels, n_blocks, record_bytes;

  // Calls `body` with the first record of a panel. `BFloat16` is the device's type for that.
  template <class BFloat16, class Body>
  KVEXT_DEVICE void with_panel(int64_t panel, Body body) const {
    const int64_t first = panel * n_blocks;
    if (record_bytes == kWideRecordBytes) {
      body(static_cast<Record<8, BFloat16>*>(data) + first);
    } else if (record_bytes == kNarrowRecordBytes) {
      body(static_cast<Record<4, BFloat16>*>(data) + first);
    } else {
      body(static_cast<Record<4, float>*>(data) + first);
    }
  }
};

// A matrix [n_outputs, n_inputs], dense or in blocks. Dense, it is [n_panels, n_inputs, 32] on the
// CPU. On CUDA it is as cuBLAS takes it, with each output's weights padded to a multiple of 8.
struct Weights {
  const void* dense;          // null if it is in blocks
  Dtype dtype;                // of `dense`
  Blocks narrow, wide;        // the first panels, and the rest
  const float* input_scales;  // [n_inputs], or null
  int n_outputs, n_inputs;

  KVEXT_BOTH int padded_inputs() const { return (n_inputs + 7) / 8 * 8; }

  template <class BFloat16, class Body>
  KVEXT_DEVICE void with_panel(int panel, Body body) const {
    const bool is_narrow = panel < narrow.n_panels;
    const Blocks blocks = is_narrow ? Blocks(narrow) : Blocks(wide);
    blocks.with_panel<BFloat16>(is_narrow ? panel : panel - narrow.n_panels, body);
  }
};

}  // namespace kvext
