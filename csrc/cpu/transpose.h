// Turns a checkpoint's rows of weights into the order of a panel.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>

#include "cpu/kernels.h"
#include "cpu/prefetch.h"

namespace kvext::cpu {
namespace {

// Returns a[kFirst], b[kFirst], a[kFirst + 1], b[kFirst + 1] and so on, which is one instruction.
template <int kFirst, class Vector, size_t... kLane>
inline Vector zipped(Vector a, Vector b, std::index_sequence<kLane...>) {
  return Vector{(kLane % 2 ? b : a)[kFirst + kLane / 2]...};
}

// Writes up to kBlockInputs of a panel's inputs, from `first_input` on, as [n_inputs, 32]. Outputs
// past the matrix's last are zeros.
template <class T>
inline void transpose_block(T* __restrict to, const Rows& rows, int64_t panel, int first_input) {
  const int n_inputs = std::min(kBlockInputs, rows.n_inputs - first_input);
  const int n_outputs = std::min<int64_t>(kPanelWidth, rows.n_outputs - panel * kPanelWidth);
  if (n_outputs < kPanelWidth) std::memset(to, 0, sizeof(T) * n_inputs * kPanelWidth);
  const auto row = [&](int output) {
    return rows.weights.at<const T>(panel * kPanelWidth + output) + first_input;
  };
  using Eight = uint16_t __attribute__((vector_size(16)));
  using Four = uint32_t __attribute__((vector_size(16)));
  using Vector = std::conditional_t<sizeof(T) == 2, Eight, Four>;
  constexpr int kSide = 16 / sizeof(T);
  for (int output = 0; output < n_outputs; output += kSide) {
    int input = 0;
    for (; output + kSide <= n_outputs && input + kSide <= n_inputs; input += kSide) {
      Vector square[kSide], shuffled[kSide];
      for (int i = 0; i < kSide; ++i) std::memcpy(square + i, row(output + i) + input, 16);
      // Each round interleaves the two halves, and log2(kSide) rounds make a transposition.
      _Pragma("GCC unroll 3") for (int round = 1; round < kSide; round *= 2) {
        constexpr auto kEach = std::make_index_sequence<kSide>{};
        for (int i = 0; i < kSide / 2; ++i) {
          shuffled[2 * i] = zipped<0>(square[i], square[kSide / 2 + i], kEach);
          shuffled[2 * i + 1] = zipped<kSide / 2>(square[i], square[kSide / 2 + i], kEach);
        }
        for (int i = 0; i < kSide; ++i) square[i] = shuffled[i];
      }
      for (int i = 0; i < kSide; ++i) {
        std::memcpy(to + (input + i) * kPanelWidth + output, square + i, 16);
      }
    }
    for (; input < n_inputs; ++input) {
      for (int i = output; i < std::min(n_outputs, output + kSide); ++i) {
        std::memcpy(to + input * kPanelWidth + i, row(i) + input, sizeof(T));
      }
    }
  }
}

// Prefetches one block's share of the next panel's rows.
template <class T>
inline void prefetch_next_panel(const Rows& rows, int64_t panel, int first_input) {
  const int64_t end = std::min<int64_t>(rows.n_outputs, (panel + 2) * kPanelWidth);
  if (end <= (panel + 1) * kPanelWidth) return;
  const char* next = rows.weights.at<const char>((panel + 1) * kPanelWidth);
  constexpr int kBytes = kBlockInputs * kPanelWidth * sizeof(T);
  next += int64_t{first_input} / kBlockInputs * kBytes;
  prefetch<Cache::kL2>(next, kBytes);
}

}  // namespace
}  // namespace kvext::cpu
