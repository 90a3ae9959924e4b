// How a lane reads a matrix, dense or in blocks. A warp covers 32 outputs by a block of 32 inputs,
// and lane l takes a piece of that: four neighbouring outputs, by the eight inputs from 8 (l % 4)
// on. In either layout a piece is a few 16-byte loads, and a warp's loads fill whole sectors.
#pragma once

#include "cuda/device.cuh"

namespace kvext::cuda {

constexpr int kPieceOutputs = 4;

__device__ inline int first_input(int block) { return block * kBlockInputs + threadIdx.x % 4 * 8; }

__device__ inline unsigned word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// A code less its zero. In the low bits of 2^23 it is already a float, with no slow conversion.
template <class R>
__device__ inline float code_value(unsigned code) {
  return __uint_as_float(0x4b000000 | code) - (0x1p23f + R::kZero);
}

template <class T>
struct DenseReader {
  static constexpr bool kIsDense = true;
  static constexpr int kInFlight = 4 / sizeof(T);  // pieces, which makes eight loads

  struct Piece {
    Eight<T> outputs[kPieceOutputs];

    __device__ float weight(int output, int input) const { return outputs[output][input]; }
    __device__ float scale(int) const { return 1; }
  };

  // Outputs past the end repeat the last one.
  __device__ DenseReader(const Weights& w, int first_output) : n_inputs(w.n_inputs) {
#pragma unroll
    for (int i = 0; i < kPieceOutputs; ++i) {
      const int64_t output = min(first_output + i, w.n_outputs - 1);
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

template <class R>
struct BlockReader {
  using Record = R;
  using Scale = typename R::Scale;
  static constexpr bool kIsDense = false;
  static constexpr int kInFlight = 16 / R::kBits, kRows = R::kBits / 4;

  using Scales = std::conditional_t<sizeof(Scale) == 2, uint2, uint4>;

  struct Piece {
    uint4 rows[kRows];
    Scales scales;

    // The codes of inputs `pair` and `pair + 4` are the low bits of its halves.
    __device__ unsigned shifted(int output, int pair) const {
      return word_of(rows[pair / R::kWordPairs], output) >> pair % R::kWordPairs * R::kBits;
    }

    // Before it is scaled.
    __device__ float weight(int output, int input) const {
      const unsigned pair = R::codes(shifted(output, input % 4), 0);
      return code_value<R>(input < 4 ? pair & 0xffff : pair >> 16);
    }

    __device__ float scale(int output) const {
      Scale each[kPieceOutputs];
      memcpy(static_cast<void*>(each), &scales, sizeof scales);
      return widen(each[output]);
    }
  };

  __device__ Piece load(int block) const {
    Piece piece{};
    if (block >= n_blocks) return piece;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      piece.rows[i] = load_once(&records[block].words[threadIdx.x % 4 * kRows + i][lane]);
    }
    piece.scales = *reinterpret_cast<const Scales*>(&records[block].scales[lane]);
    return piece;
  }

  const R* records;
  int lane, n_blocks;  // `lane` is the first output's place in the panel
};

// Calls `body` with a reader of the four outputs from `first_output` on, a multiple of 4 in blocks.
template <class T, bool kIsDense, class Body>
__device__ void with_reader(const Weights& w, int first_output, Body body) {
  if constexpr (kIsDense) {
    body(DenseReader<T>(w, first_output));
  } else {
    const int output = min(first_output, (w.n_outputs - 1) / kPieceOutputs * kPieceOutputs);
    w.with_panel<__nv_bfloat16>(output / kPanelWidth, [&](const auto* records) {
      using R = std::decay_t<decltype(*records)>;
      body(BlockReader<R>{records, output % kPanelWidth, w.wide.n_blocks});
    });
  }
}

}  // namespace kvext::cuda
