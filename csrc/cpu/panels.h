// The outer loop that the dense and the quantised linear kernels share: one pass of a tile of
// tokens over a few panels, with its prefetching and its stores.
#pragma once

#include "cpu/panel_tasks.h"

namespace kvext::cpu {
namespace {

constexpr int kTurnBytes = 512;    // how much of one stream is multiplied before the next
constexpr int kAheadBytes = 1024;  // how far ahead each stream is prefetched
constexpr int kBurstBytes = 1024;  // a longer burst of prefetches would stall the arithmetic

// `sums` is [kTokens, kVectors]. The last panel may extend past the last output.
template <int kTokens, int kVectors>
inline void store_outputs(const Product& p, const Vec* sums, int first_token, int first_output) {
  const int n_left = p.n_outputs - first_output;
  const bool adds = p.adds;
  const float* biases = p.bias ? p.bias + first_output : nullptr;
  for (int t = 0; t < kTokens; ++t, sums += kVectors) {
    if (p.mask && !p.mask[first_token + t]) continue;
    float* out = p.out_of(first_token + t) + first_output;
    if (!adds && !biases && n_left >= kVectors * kLanes) {
      std::memcpy(out, sums, kVectors * sizeof(Vec));
      continue;
    }
    for (int i = 0; i < std::min(n_left, kVectors * kLanes); i += kLanes) {
      const int n = n_left - i;
      const Vec bias = biases ? load(biases + i, n) : Vec{};
      store(out + i, sums[i / kLanes] + (adds ? bias + load(out + i, n) : bias), n);
    }
  }
}

// Returns how many vectors of outputs the registers can hold for each of a tile's tokens.
constexpr int vectors_for(int n_tokens, int most_tokens) {
  // Only NEON has enough registers, and short enough vectors, to give one token eight vectors.
  const int most = n_tokens <= most_tokens / 12               ? 8
                   : n_tokens <= std::max(most_tokens / 3, 2) ? 4
                                                              : 2;
  return std::min(kPanelWidth / kLanes, most);
}

// Runs a pass in turns, and prefetches before each. A panel is `n_steps` steps of equal size.
// add(sums, panel's data, lane, first step, end step) must add those steps' products to `sums`,
// which is [kTokens, kVectors] and holds the outputs from `lane` on. order(sums) must then put them
// in the order of the outputs. Each output is summed step by step, however the turns fall.
template <int kTokens, int kVectors, class Add, class Order>
__attribute__((always_inline)) inline void multiply_in_turns(const Product& p, const Pass& pass,
                                                             int n_steps, Add add, Order order) {
  constexpr int kWidth = kVectors * kLanes, kSweeps = kPanelWidth / kWidth;
  Vec sums[kStreams][kSweeps][kTokens * kVectors];
  std::memset(sums, 0, pass.n_panels * sizeof sums[0]);
  for (int t = 0; t < kTokens; ++t) {
    for (int stream = 0; stream < pass.n_panels; ++stream) {
      const float* out = p.out_of(pass.first_token + t) + pass.panel(stream) * kPanelWidth;
      __builtin_prefetch(out, 1), __builtin_prefetch(out + kPanelWidth / 2, 1);
    }
  }
  const int64_t panel_bytes = p.bytes_of(pass.first_panel);
  const char* const first = p.data_of(pass.first_panel);
  const int step_bytes = ceil_div(panel_bytes, n_steps);
  const bool is_streamed = pass.panel_stride != 0;
  // This many sweeps and tiles share the prefetching of one turn.
  const int n_shares = kSweeps * pass.n_parts;
  const int turn_bytes = is_streamed ? kTurnBytes : kBurstBytes * n_shares;
  const int turn = std::clamp(turn_bytes / step_bytes, 1, n_steps);
  const int sweep_bytes = ceil_div(turn * step_bytes, n_shares);
  int64_t ahead = is_streamed ? kAheadBytes : panel_bytes + panel_bytes * pass.part / pass.n_parts;
  for (int begin = 0; begin < n_steps; begin += turn, ahead += kSweeps * sweep_bytes) {
    const int end = std::min(begin + turn, n_steps);
    for (int stream = 0; stream < pass.n_panels; ++stream) {
      const char* panel = first + stream * pass.panel_stride * panel_bytes;
      _Pragma("GCC unroll 1") for (int sweep = 0; sweep < kSweeps; ++sweep) {
        const char* wanted = panel + ahead + sweep * sweep_bytes;
        if (is_streamed) {
          prefetch<Cache::kL1>(wanted, sweep_bytes);
        } else {
          prefetch<Cache::kL2>(wanted, sweep_bytes);
        }
        add(sums[stream][sweep], panel, sweep * kWidth, begin, end);
      }
    }
  }
  for (int stream = 0; stream < pass.n_panels; ++stream) {
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      order(sums[stream][sweep]);
      store_outputs<kTokens, kVectors>(p, sums[stream][sweep], pass.first_token,
                                       pass.panel(stream) * kPanelWidth + sweep * kWidth);
    }
  }
}

}  // namespace
}  // namespace kvext::cpu
