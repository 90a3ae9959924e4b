// How a lane reads a matrix straight into registers, dense or in blocks. A warp covers 32 outputs
// by a block of 32 inputs, and lane l takes a piece of that: four neighbouring outputs, by the
// eight inputs from 8 (l % 4) on. In either layout a piece is a few 16-byte loads, and a warp's
// loads fill whole sectors.
#pragma once

#include "cuda/device.cuh"

namespace kvext::cuda {

constexpr int kPieceOutputs = 4;

__device__ inline int first_input(int block) { return block * kBlockInputs + threadIdx.x % 4 * 8; }

__device__ inline unsigned word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// Returns the low halves of two words or, if `which` is 1, their high halves.
__device__ inline unsigned halves_of(unsigned a, unsigned b, int which) {
  return __byte_perm(a, b, which ? 0x7632 : 0x5410);
}

template <class T>
__device__ inline float of_four(const uint2& words, int index) {
  T each[4];
  memcpy(static_cast<void*>(each), &words, sizeof words);
  return widen(each[index]);
}

// Returns a code minus its zero. Placing the code in the low bits of 2^23 makes it a float without
// a slow conversion instruction.
template <class C>
__device__ inline float code_value(unsigned code) {
  return __uint_as_float(0x4b000000 | code) - (0x1p23f + C::kZero);
}

template <class T>
struct DenseReader {
  struct Piece {
    Eight<T> outputs[kPieceOutputs];
  };

  __device__ float weight(const Piece& piece, int output, int input) const {
    return piece.outputs[output][input];
  }
  __device__ float scale(const Piece&, int) const { return 1; }

  // Outputs past the end repeat the last one.
  __device__ DenseReader(const Weights& w, int n_skipped, int first_output) : n_inputs(w.n_inputs) {
#pragma unroll
    for (int i = 0; i < kPieceOutputs; ++i) {
      const int64_t output = n_skipped + min(first_output + i, w.n_outputs - 1);
      outputs[i] = static_cast<const T*>(w.dense) + output * w.padded_inputs();
    }
  }

  __device__ Piece load(int block) const {
    Piece piece{};
    if (first_input(block) >= n_inputs) return piece;
#pragma unroll
    for (int i = 0; i < kPieceOutputs; ++i) {
#pragma unroll
      for (int j = 0; j < Eight<T>::kPieces; ++j) {
        piece.outputs[i].pieces[j] =
            load_once(outputs[i] + first_input(block) + j * 16 / sizeof(T));
      }
    }
    return piece;
  }

  const T* outputs[kPieceOutputs];
  int n_inputs;
};

template <class C>
struct BlockReader {
  // A piece's four pairs lie in one row of words, or in two.
  static constexpr int kRows = C::kBits == 4 ? 1 : 2;

  struct Piece {
    uint4 rows[kRows];
    uint4 scales;  // 16-bit ones fill half of it
    uint2 offsets;
  };

  __device__ static int first_bit() { return threadIdx.x % 4 * 4 * C::kBits; }

  __device__ Piece load(int block) const {
    Piece piece{};
    if (block >= n_blocks) return piece;
    const char* words = records + blocks.words(block) + first_bit() / 16 * kRowBytes + lane * 4;
#pragma unroll
    for (int i = 0; i < kRows; ++i) piece.rows[i] = load_once(words + i * kRowBytes);
    const int half = threadIdx.x % 4 / 2;
    const char* scales = records + blocks.scales(block, half);
    if (blocks.scale_type == Dtype::kFloat32) {
      piece.scales = *reinterpret_cast<const uint4*>(scales + lane * 4);
    } else {
      const uint2 narrow = *reinterpret_cast<const uint2*>(scales + lane * 2);
      piece.scales.x = narrow.x, piece.scales.y = narrow.y;
    }
    if (blocks.offsets_at) {
      piece.offsets =
          *reinterpret_cast<const uint2*>(records + blocks.offsets(block, half) + lane * 2);
    }
    return piece;
  }

  // Returns a word whose halves have the codes of inputs `pair` and `pair + 4` in their low bits.
  __device__ unsigned shifted(const Piece& piece, int output, int pair) const {
    if constexpr (C::kIsFloat) {
      return C::numbers(word_of(piece.rows[0], output) >> pair * C::kBits);
    } else if constexpr (16 % C::kBits == 0) {
      return word_of(piece.rows[pair * C::kBits / 16], output) >> pair * C::kBits % 16;
    } else {
      const unsigned a = word_of(piece.rows[0], output), b = word_of(piece.rows[1], output);
      const int shift = first_bit() % 16 + pair * C::kBits;
      return halves_of(halves_of(a, b, 0) >> shift, halves_of(a, b, 1) >> shift, 0);
    }
  }

  __device__ float offset(const Piece& piece, int output) const {
    return of_four<__half>(piece.offsets, output);
  }

  // Returns a weight before its scale is applied.
  __device__ float weight(const Piece& piece, int output, int input) const {
    const unsigned code = shifted(piece, output, input % 4) >> input / 4 * 16;
    return code_value<C>(code & C::kMask) - offset(piece, output);
  }

  __device__ float scale(const Piece& piece, int output) const {
    const uint2 narrow{piece.scales.x, piece.scales.y};
    return blocks.scale_type == Dtype::kFloat32   ? __uint_as_float(word_of(piece.scales, output))
           : blocks.scale_type == Dtype::kFloat16 ? of_four<__half>(narrow, output)
                                                  : of_four<__nv_bfloat16>(narrow, output);
  }

  Blocks blocks;
  const char* records;
  int lane, n_blocks;  // `lane` is the first output's place in the panel
};

// Returns the first of the four stored outputs that a lane reads from a quantised matrix. A lane
// past the matrix's end reads its last four.
__device__ inline int stored_piece(const Weights& w, int n_skipped, int first_output) {
  return n_skipped + min(first_output, (w.n_outputs - 1) / kPieceOutputs * kPieceOutputs);
}

// Calls `body` with a reader of the four outputs from `first_output` on. In a quantised matrix,
// that must be a multiple of 4, and the outputs must have the format of `panel`, which is the same
// for a whole block of threads. Both are counted after the `n_skipped` outputs of other experts.
template <class Body>
__device__ void with_reader(const Weights& w, int n_skipped, int panel, int first_output,
                            Body body) {
  if (w.dense) {
    return with_device_type(
        w.dtype, [&](auto t) { body(DenseReader<decltype(t)>(w, n_skipped, first_output)); });
  }
  const int output = stored_piece(w, n_skipped, first_output);
  const Blocks blocks = w.blocks_of(n_skipped / kPanelWidth + panel);
  const char* records = w.records_of(output / kPanelWidth);
  blocks.with_codes([&](auto codes) {
    body(BlockReader<decltype(codes)>{blocks, records, output % kPanelWidth, w.n_blocks()});
  });
}

}  // namespace kvext::cuda
