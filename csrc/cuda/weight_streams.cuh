// How a warp streams one panel of weights through shared memory, and converts them to the operands
// of tensor-core products. A stage is a few blocks of 32 inputs. A stream has three steps:
//   fetch   starts to copy a stage, with each eight lanes copying 128 neighbouring bytes
//   settle  is called by each lane once its own copies have arrived, before the warp synchronises
//   read    gives a lane its operands for one block
// Each format is a type of its own, so nothing about the format is decided in the loop.
#pragma once

#include "cuda/linear.cuh"
#include "cuda/weights.cuh"

namespace kvext::cuda {

constexpr int kCopyBytes = 16;

// A lane's part of a block. Lane l has the four outputs from 4 (l / 4) on. In each half of the
// block's inputs, it has two pairs of weights for each of them.
struct Operands {
  unsigned pairs[2][kPieceOutputs][2];
  float4 scales[2];  // of the outputs, in each half
};

// Streams 16-bit weights. A stage has a row of 128 bytes for each output. Half of the rows have
// their two blocks swapped, so that the eight lanes that read together use different banks.
template <class T>
class DenseStream {
 public:
  using Element = T;
  static constexpr int kBlocks = 2, kStageBytes = kPanelWidth * kRowBytes;
  static constexpr bool kIsDense = true, kIsHalved = false;

  __device__ DenseStream(const Product& p, const Tile& tile, int panel)
      : row_bytes_(p.padded_inputs() * int{sizeof(T)}) {
    const int first = p.output(panel, lane() / 8 * 8);
    n_rows_ = p.n_outputs - first;
    rows_ = static_cast<const char*>(p.dense) + int64_t{p.n_skipped(tile) + first} * row_bytes_;
  }

  __device__ void fetch(char* stage, int index) const {
    const int piece = lane() % 8, at = index * kRowBytes + piece * kCopyBytes;
    const char* from = rows_ + at;
#pragma unroll
    for (int row = 0; row < 8; ++row, from += row_bytes_) {
      char* to = stage + (lane() / 8 * 8 + row) * kRowBytes + (piece ^ (row & 4)) * kCopyBytes;
      copy_async(to, from, row < n_rows_ && at < row_bytes_);
    }
  }

  __device__ void settle(char*) const {}

  __device__ Operands read(const char* stage, int block) const {
    const int piece = (block * 4 + lane() % 4) ^ (lane() & 4);
    const char* rows = stage + lane() / 4 * kPieceOutputs * kRowBytes + piece * kCopyBytes;
    Operands operands;
#pragma unroll
    for (int output = 0; output < kPieceOutputs; ++output) {
      const uint4 words = *reinterpret_cast<const uint4*>(rows + output * kRowBytes);
#pragma unroll
      for (int i = 0; i < 4; ++i) operands.pairs[i / 2][output][i % 2] = word_of(words, i);
    }
    return operands;
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  const char* rows_;
  int row_bytes_, n_rows_;
};

constexpr int kMantissaBits = 10;  // of float16

// Returns the codes at bit `at` of a word's halves, minus their zero, as a pair of float16. The
// codes must lie within the mantissa. Placed there, a code adds exactly to a power of two, so one
// subtraction leaves its value.
template <class C>
__device__ unsigned pair_of_codes(unsigned word, int at) {
  constexpr unsigned kBoth = 0x10001;
  const unsigned power = 0x6400 - (at << kMantissaBits);  // 1024 / 2^at
  return subtract_pairs<__half>(mask_and_flip(word, (C::kMask << at) * kBoth, power * kBoth),
                                (power + (C::kZero << at)) * kBoth);
}

// Returns the high bytes of the float16 values of MXFP4's four codes from `first` on. Their low
// bytes are zero.
KVEXT_BOTH constexpr unsigned float_code_bytes(int first) {
  unsigned bytes = 0;
  for (int i = 0; i < 4; ++i) {
    const int value = int(FloatCodes::number(first + i)) - FloatCodes::kZero;
    const int size = value < 0 ? -value : value, exponent = (size >= 2) + (size >= 4) + (size >= 8);
    const unsigned magnitude = size ? (15 + exponent) << 2 | (size << 2 >> exponent & 3) : 0;
    bytes |= (value < 0 ? 0x80 | magnitude : magnitude) << 8 * i;
  }
  return bytes;
}

// Looks up the four MXFP4 codes in the low half of a word. A byte permutation is a table of eight
// entries, so it looks in both halves of the table, and each code's top bit chooses between them.
__device__ inline void pairs_of_float_codes(unsigned codes, unsigned (&pairs)[2]) {
  constexpr unsigned kTable[] = {float_code_bytes(0), float_code_bytes(4), float_code_bytes(8),
                                 float_code_bytes(12)};
  const unsigned low = __byte_perm(kTable[0], kTable[1], codes & 0x7777);
  const unsigned high = __byte_perm(kTable[2], kTable[3], codes & 0x7777);
  const unsigned bytes = __byte_perm(low, high, (codes >> 1 & 0x4444) | 0x3210);
  pairs[0] = __byte_perm(bytes, 0, 0x2404);
  pairs[1] = __byte_perm(bytes, 0, 0x3414);
}

// Returns how many rows of 128 bytes a block takes in a stage: its words, float32 scales for each
// group, and any offsets.
KVEXT_BOTH constexpr int staged_rows(int bits, bool is_halved, bool has_offsets) {
  return bits + 1 + is_halved + has_offsets;
}

constexpr int kStagedBlocks = kMostStageInputs / kBlockInputs;

// Streams quantised weights. Each eight lanes copy one block of a stage, and each of those lanes
// copies four of its outputs. If a group is longer than a block, each block gets its own copy of
// the scales.
template <class C, bool kHalved, bool kHasOffsets>
class BlockStream {
 public:
  using Element = __half;
  static constexpr int kBlocks = kStagedBlocks;
  static constexpr bool kIsDense = false, kIsHalved = kHalved;

  __device__ BlockStream(const Product& p, const Blocks& blocks, int output)
      : blocks_(blocks),
        records_(p.records_of(output / kPanelWidth)),
        place_(output % kPanelWidth),
        n_blocks_(p.n_blocks()) {}

  __device__ void fetch(char* stage, int index) const {
    const int block = index * kBlocks + lane() / 8;
    const bool exists = block < n_blocks_;
    const char* record = records_ + unsigned(blocks_.record(block));
    const char* words = records_ + unsigned(blocks_.words(block) + place_ * 4);
    char* to = stage + lane() / 8 * kBlockBytes;
#pragma unroll
    for (int row = 0; row < C::kBits; ++row) {
      copy_async(to + word_offset(row, lane() % 8), words + row * kRowBytes, exists);
    }
    const bool is_wide = blocks_.scale_type == Dtype::kFloat32;
    const char* scales = record + unsigned(place_ * (is_wide ? 4 : 2));
    const char* offsets = record + unsigned(blocks_.offsets_at + place_ * 2);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      char* own = to + scales_offset(group, lane() % 8);
      if (is_wide) {
        copy_async(own, scales + group * kPanelWidth * 4, exists);
      } else {
        copy_async<8>(own, scales + group * kPanelWidth * 2, exists);
      }
      if constexpr (kHasOffsets) {
        copy_async<8>(to + offsets_offset(group, lane() % 8), offsets + group * kPanelWidth * 2,
                      exists);
      }
    }
  }

  // Widens 16-bit scales in place. That is done once here, and not by all four lanes that use them.
  __device__ void settle(char* stage) const {
    if (blocks_.scale_type == Dtype::kFloat32) return;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      char* at = stage + lane() / 8 * kBlockBytes + scales_offset(group, lane() % 8);
      const uint2 narrow = *reinterpret_cast<const uint2*>(at);
      // A bfloat16 is the high half of its float32.
      const auto wide = [&](int i) {
        return blocks_.scale_type == Dtype::kFloat16
                   ? of_four<__half>(narrow, i)
                   : __uint_as_float(halves_of(0, i < 2 ? narrow.x : narrow.y, i % 2));
      };
      *reinterpret_cast<float4*>(at) = {wide(0), wide(1), wide(2), wide(3)};
    }
  }

  __device__ Operands read(const char* stage, int block) const {
    const char* own = stage + block * kBlockBytes;
    const int piece = lane() / 4;
    Operands operands;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int group = kHalved ? half : 0;
      decode(own, half, operands.pairs[half]);
      operands.scales[half] = *reinterpret_cast<const float4*>(own + scales_offset(group, piece));
      if constexpr (kHasOffsets) {
        const uint2 offsets = *reinterpret_cast<const uint2*>(own + offsets_offset(group, piece));
#pragma unroll
        for (int output = 0; output < kPieceOutputs; ++output) {
          const unsigned two = output < 2 ? offsets.x : offsets.y;
          for (unsigned& pair : operands.pairs[half][output]) {
            pair = subtract_half(pair, two, output % 2);
          }
        }
      }
    }
    return operands;
  }

 private:
  static constexpr int kGroups = 1 + kHalved;
  static constexpr int kBlockBytes = staged_rows(C::kBits, kHalved, kHasOffsets) * kRowBytes;

  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  // These give a piece's place in a staged block. Each row of words has its pieces in another
  // order, so that lanes that read the same piece of different rows use different banks.
  __device__ static int word_offset(int row, int piece) {
    return row * kRowBytes + (piece * kCopyBytes ^ (row & 3) * 2 * kCopyBytes);
  }
  __device__ static int scales_offset(int group, int piece) {
    return (C::kBits + group) * kRowBytes + piece * kCopyBytes;
  }
  __device__ static int offsets_offset(int group, int piece) {
    return scales_offset(kGroups, piece) + group * 8;
  }

  // Lane l takes pairs 2 (l % 4) and the next, of that half's eight. Their codes are neighbours in
  // each of an output's two streams, so one window of 16 bits holds them both.
  __device__ static void decode(const char* block, int half, unsigned (&pairs)[kPieceOutputs][2]) {
    const unsigned bit = (half * 8 + threadIdx.x % 4 * 2) * C::kBits;
    const int row = bit / 16, in_byte = threadIdx.x % 4 * 2 * C::kBits % 8;
    const auto words = [&](int of_row) {
      return *reinterpret_cast<const uint4*>(block + word_offset(of_row, lane() / 4));
    };
    constexpr bool kMayStraddle = 16 % (2 * C::kBits) != 0;
    const uint4 first = words(row),
                second = kMayStraddle ? words(min(row + 1, C::kBits - 1)) : first;
    const bool starts_in_high_byte = bit % 16 >= 8;
#pragma unroll
    for (int output = 0; output < kPieceOutputs; ++output) {
      const unsigned a = word_of(first, output), b = word_of(second, output);
      if constexpr (C::kIsFloat) {
        pairs_of_float_codes(__byte_perm(a, 0, starts_in_high_byte ? 0x31 : 0x20), pairs[output]);
        continue;
      }
      const unsigned window = kMayStraddle
                                  ? __byte_perm(a, b, starts_in_high_byte ? 0x6341 : 0x3210)
                                  : a >> (starts_in_high_byte ? 8 : 0);
      if constexpr (2 * C::kBits <= kMantissaBits) {
        pairs[output][0] = pair_of_codes<C>(window >> in_byte, 0);
        pairs[output][1] = pair_of_codes<C>(window >> in_byte, C::kBits);
      } else {
        // The first code starts at bit 0 or, with six bits, perhaps at bit 4.
        pairs[output][0] = pair_of_codes<C>(window, in_byte);
        pairs[output][1] = pair_of_codes<C>(window >> C::kBits, in_byte);
      }
    }
  }

  Blocks blocks_;
  const char* records_;
  int place_, n_blocks_;  // `place_` is that of this lane's first output, in its panel
};

// Returns the bytes of one warp's stage of these weights.
inline int stage_bytes(const Weights& w) {
  const auto bytes = [](const Blocks& b) {
    const int n_rows = staged_rows(b.bits, b.is_halved, b.offsets_at != 0);
    return b.n_panels ? kStagedBlocks * n_rows * kRowBytes : 0;
  };
  return w.dense ? DenseStream<__half>::kStageBytes : std::max(bytes(w.first), bytes(w.rest));
}

inline int stage_inputs(const Weights& w) {
  return (w.dense ? DenseStream<__half>::kBlocks : kStagedBlocks) * kBlockInputs;
}

// Calls `body` with the stream of that panel's weights. `first_panel` is the panel of the block's
// first warp. All the block's warps have one format, so the compiler can keep it in uniform
// registers.
template <bool kIsDense, class Body>
__device__ void with_stream(const Product& p, const Tile& tile, int first_panel, int panel,
                            Body body) {
  if constexpr (kIsDense) {
    if (p.dtype == Dtype::kFloat16) return body(DenseStream<__half>(p, tile, panel));
    body(DenseStream<__nv_bfloat16>(p, tile, panel));
  } else {
    const int n_skipped = p.n_skipped(tile);
    const int output = stored_piece(p, n_skipped, p.output(panel, threadIdx.x % 8 * kPieceOutputs));
    const Blocks blocks = p.blocks_of(n_skipped / kPanelWidth + first_panel);
    blocks.with_codes([&](auto codes) {
      using C = decltype(codes);
      // These are all the formats that bind/weights.cpp accepts.
      if constexpr (!C::kIsFloat) {
        if constexpr (C::kBits != 5) {
          if (blocks.is_halved && blocks.offsets_at) {
            return body(BlockStream<C, true, true>(p, blocks, output));
          }
          if (blocks.is_halved) return body(BlockStream<C, true, false>(p, blocks, output));
        }
        if (blocks.offsets_at) return body(BlockStream<C, false, true>(p, blocks, output));
      }
      body(BlockStream<C, false, false>(p, blocks, output));
    });
  }
}

}  // namespace kvext::cuda
