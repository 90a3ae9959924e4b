// The layout of quantised weights, on both devices.
//   weight = (code - kZero - offset) * scale * the input's own scale
// A group of 16 to 256 inputs shares a scale, and an offset if the matrix has any.
//
// A block is one panel's 32 outputs by 32 inputs: a row of words for each bit of a code, with one
// word for each output. An output's words hold two streams of codes, low bits first: one in their
// low halves, and one, of the inputs 4 later, in their high halves. So a shift and a mask make a
// pair of 16-bit integers to multiply.
//
// A record is a group's blocks, or one block of two groups. It holds a row of scales for each
// group, then a row of float16 offsets for each, then the words. A panel ends with the block of
// its last input, even inside a record.
#pragma once

#include "paged.h"

namespace kvext {

constexpr int kPanelWidth = 32, kBlockInputs = 32, kBlockPairs = kBlockInputs / 2;
constexpr int kRowBytes = kPanelWidth * sizeof(uint32_t);

// The input in a pair's low half. The one in its high half is 4 later.
KVEXT_BOTH constexpr int first_of_pair(int pair) { return pair / 4 * 8 + pair % 4; }

template <int kCodeBits>
struct Codes {
  static constexpr int kBits = kCodeBits, kZero = 1 << (kBits - 1), kMask = 2 * kZero - 1;
  static constexpr bool kIsFloat = false;

  // One pair's codes, each in the low bits of its half. `word(row)` is the output's word in a row.
  template <class Word>
  KVEXT_BOTH static uint32_t pair(Word word, int index) {
    const int row = index * kBits / 16, shift = index * kBits % 16;
    const int n_here = 16 - shift < kBits ? 16 - shift : kBits;
    const uint32_t here = word(row) >> shift & ((1 << n_here) - 1) * 0x10001u;
    if (n_here == kBits) return here;
    return here | (word(row + 1) & ((1 << (kBits - n_here)) - 1) * 0x10001u) << n_here;
  }
};

// MXFP4's fifteen values, doubled and in ascending order. A code stands for one of the whole
// numbers 0, 4, 6, 8 to 16, 18, 20 and 24, which then counts as any other code does.
struct FloatCodes {
  static constexpr int kBits = 4, kZero = 12, kMask = 31;
  static constexpr bool kIsFloat = true;

  KVEXT_BOTH static constexpr uint32_t number(uint32_t code) {
    return code + (0x9a76555555555430 >> 4 * code & 15);
  }

  // Of the codes in the low bits of a word's halves.
  KVEXT_BOTH static uint32_t numbers(uint32_t word) {
    return number(word & 15) | number(word >> 16 & 15) << 16;
  }

  template <class Word>
  KVEXT_BOTH static uint32_t pair(Word word, int index) {
    return numbers(Codes<4>::pair(word, index));
  }
};

// Panels of records in one format.
struct Blocks {
  char* data;
  int64_t panel_bytes;
  int n_panels, bits;
  Dtype scale_type;
  int record_shift;                        // a record has 2 to this power of blocks
  int record_bytes, offsets_at, words_at;  // `offsets_at` is 0 if there are no offsets
  bool is_halved;                          // whether a block is two groups
  bool is_float;                           // whether the codes are FloatCodes

  KVEXT_BOTH int zero() const { return is_float ? FloatCodes::kZero : 1 << (bits - 1); }
  KVEXT_BOTH char* panel(int64_t index) const { return data + index * panel_bytes; }

  // These four are counted in bytes from the panel's start. `half` is 0 or 1, of the block.
  KVEXT_BOTH int record(int block) const { return (block >> record_shift) * record_bytes; }
  KVEXT_BOTH int words(int block) const {
    return record(block) + words_at + (block & ((1 << record_shift) - 1)) * bits * kRowBytes;
  }
  KVEXT_BOTH int scales(int block, int half) const {
    return record(block) + (is_halved ? half * kPanelWidth * size_of(scale_type) : 0);
  }
  KVEXT_BOTH int offsets(int block, int half) const {
    return record(block) + offsets_at + (is_halved ? half * kPanelWidth * 2 : 0);
  }

  template <class Body>
  KVEXT_DEVICE void with_codes(Body body) const {
    if (is_float) return body(FloatCodes{});
    if (bits == 4) return body(Codes<4>{});
    if (bits == 5) return body(Codes<5>{});
    if (bits == 6) return body(Codes<6>{});
    body(Codes<8>{});
  }
};

// A matrix [n_outputs, n_inputs], dense or in blocks. Dense, it is [n_panels, n_inputs, 32] on the
// CPU. On CUDA it is as cuBLAS takes it, with each output's weights padded to a multiple of 8.
struct Weights {
  const void* dense;          // null if it is in blocks
  Dtype dtype;                // of `dense`
  Blocks first, rest;         // the first panels may have another format than the rest
  const float* input_scales;  // [n_inputs], or null
  int n_outputs, n_inputs;

  KVEXT_BOTH int padded_inputs() const { return (n_inputs + 7) / 8 * 8; }
  KVEXT_BOTH int n_blocks() const { return (n_inputs + kBlockInputs - 1) / kBlockInputs; }

  KVEXT_BOTH Blocks blocks_of(int panel) const {
    return panel < first.n_panels ? Blocks(first) : Blocks(rest);
  }
  KVEXT_BOTH const char* records_of(int panel) const {
    return panel < first.n_panels ? first.panel(panel) : rest.panel(panel - first.n_panels);
  }
};

}  // namespace kvext
