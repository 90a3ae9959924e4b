// The layout of quantised weights, on both devices.
//   weight = (code - kZero - offset) * scale * the input's own scale
// A *group* is 16 to 256 inputs of one output that share a scale, and an offset if the matrix has
// offsets. A *panel* is 32 neighbouring outputs, over all the inputs.
//
// A *block* is a panel's codes for 32 inputs. It has as many rows as a code has bits, and each row
// has one 32-bit word for each output. An output's words hold two streams of codes, low bits first.
// One stream runs through the words' low halves. The other runs through their high halves, and
// holds the inputs 4 places later. So one shift and one mask give a *pair* of 16-bit integers,
// ready to multiply.
//
// A *record* is the blocks of one group or, for groups of 16, one block that holds two groups. It
// has a row of scales for each group, then a row of float16 offsets for each group, and then the
// blocks' words. A panel is a sequence of records. It ends with the block of its last input, even
// in the middle of a record.
#pragma once

#include "paged.h"

namespace kvext {

constexpr int kPanelWidth = 32, kBlockInputs = 32, kBlockPairs = kBlockInputs / 2;
constexpr int kRowBytes = kPanelWidth * sizeof(uint32_t);

// Returns the input whose code is in a pair's low half. The high half has the input 4 places later.
KVEXT_BOTH constexpr int first_of_pair(int pair) { return pair / 4 * 8 + pair % 4; }

// Integer codes of one width.
template <int kCodeBits>
struct Codes {
  static constexpr int kBits = kCodeBits, kZero = 1 << (kBits - 1), kMask = 2 * kZero - 1;
  static constexpr bool kIsFloat = false;

  // Returns one pair's codes, each in the low bits of its half. `word(row)` must return the
  // output's word in that row of the block.
  template <class Word>
  KVEXT_BOTH static uint32_t pair(Word word, int index) {
    const int row = index * kBits / 16, shift = index * kBits % 16;
    const int n_here = 16 - shift < kBits ? 16 - shift : kBits;
    const uint32_t here = word(row) >> shift & ((1 << n_here) - 1) * 0x10001u;
    if (n_here == kBits) return here;
    return here | (word(row + 1) & ((1 << (kBits - n_here)) - 1) * 0x10001u) << n_here;
  }
};

// MXFP4's codes, which index its fifteen values, doubled and in ascending order. Each code is first
// mapped to one of the whole numbers 0, 4, 6, 8 to 16, 18, 20 and 24. That number is then used like
// an integer code whose zero is 12.
struct FloatCodes {
  static constexpr int kBits = 4, kZero = 12, kMask = 31;
  static constexpr bool kIsFloat = true;

  KVEXT_BOTH static constexpr uint32_t number(uint32_t code) {
    return code + (0x9a76555555555430 >> 4 * code & 15);
  }

  // Returns the numbers of the two codes in the low bits of a word's halves.
  KVEXT_BOTH static uint32_t numbers(uint32_t word) {
    return number(word & 15) | number(word >> 16 & 15) << 16;
  }

  template <class Word>
  KVEXT_BOTH static uint32_t pair(Word word, int index) {
    return numbers(Codes<4>::pair(word, index));
  }
};

// Consecutive panels that all have one format.
struct Blocks {
  char* data;
  int64_t panel_bytes;
  int n_panels, bits;
  Dtype scale_type;
  int record_shift;                        // a record has 1 << record_shift blocks
  int record_bytes, offsets_at, words_at;  // `offsets_at` is 0 if there are no offsets
  bool is_halved;                          // whether a block holds two groups of 16 inputs
  bool is_float;                           // whether the codes are FloatCodes

  KVEXT_BOTH int zero() const { return is_float ? FloatCodes::kZero : 1 << (bits - 1); }
  KVEXT_BOTH char* panel(int64_t index) const { return data + index * panel_bytes; }

  // These four return byte offsets from the panel's start. `half` is 0 for a block's first 16
  // inputs, and 1 for the others.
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

  // Calls `body` with a value of the type that decodes this format's codes.
  template <class Body>
  KVEXT_DEVICE void with_codes(Body body) const {
    if (is_float) return body(FloatCodes{});
    if (bits == 4) return body(Codes<4>{});
    if (bits == 5) return body(Codes<5>{});
    if (bits == 6) return body(Codes<6>{});
    body(Codes<8>{});
  }
};

// A matrix [n_outputs, n_inputs], either dense or quantised into blocks. On the CPU, a dense matrix
// is [n_panels, n_inputs, 32]. On CUDA it is row-major, as cuBLAS takes it, with each output's
// weights padded to a multiple of 8.
struct Weights {
  const void* dense;          // null if the matrix is quantised
  Dtype dtype;                // of `dense`
  Blocks first, rest;         // the first panels may differ in format from the rest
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
