// What the two matrix products share: tokens go in tiles, and outputs in panels of 32.
#pragma once

#include "cpu/simd/simd.h"

namespace kvext::cpu {
namespace {

// Weights are one stream, so what lies 4 KiB on is wanted next.
template <int kBytes>
inline void prefetch_ahead(const void* now) {
  KVEXT_UNROLL
  for (int byte = 0; byte < kBytes; byte += 64) {
    __builtin_prefetch(static_cast<const char*>(now) + 4096 + byte);
  }
}

// Tiles of equal size, because a small last one would wait on its own sums.
inline int tile_size(int n_tokens, int most) {
  return n_tokens ? ceil_div(n_tokens, ceil_div(n_tokens, most)) : 1;
}

// Calls multiply(panel, first_token, n_tokens) for each panel and tile. A panel comes from memory
// once for as many tiles as stay in L2 while the panels pass by.
template <class Multiply>
void add_panels(Program& program, const Linear& p, int tile, int64_t token_bytes,
                int64_t panel_bytes, Multiply multiply) {
  constexpr int64_t kBandBytes = 256 << 10, kTaskBytes = 32 << 10;
  const int n_tiles = ceil_div(p.n_tokens, tile), n_panels = ceil_div(p.n_outputs, kPanelWidth);
  const int n_bands = ceil_div(n_tiles, std::max<int64_t>(48, kBandBytes / token_bytes) / tile);
  const int per_task = ceil_div(kTaskBytes, panel_bytes);
  const int64_t per_band = ceil_div(n_panels, per_task);
  program.add(n_bands * per_band, [=, n_tokens = p.n_tokens](int64_t task) {
    const int64_t band = task / per_band;
    const int begin = band * n_tiles / n_bands * tile, end = (band + 1) * n_tiles / n_bands * tile;
    const int first = task % per_band * per_task;
    for (int panel = first; panel < std::min(n_panels, first + per_task); ++panel) {
      for (int token = begin; token < end; token += tile) {
        multiply(panel, token, std::min(tile, n_tokens - token));
      }
    }
  });
}

// Calls body(n_tokens, n_vectors, first_lane) across a panel, as wide as the registers allow.
template <int kMostTokens, class Body>
inline void across_panel(int n_tokens, Body body) {
  with_count<kMostTokens>(n_tokens, [&](auto count) {
    constexpr int kVectors = std::min(kPanelWidth / kLanes, count <= kMostTokens / 3 ? 4 : 2);
    for (int lane = 0; lane < kPanelWidth; lane += kVectors * kLanes) {
      body(count, std::integral_constant<int, kVectors>{}, lane);
    }
  });
}

// `sums` is [n_tokens, n_vectors]. The last panel may hang over the outputs' end.
inline void store_outputs(const Linear& p, const Vec* sums, int n_tokens, int n_vectors,
                          int first_token, int output) {
  for (int v = 0; v < n_vectors && output < p.n_outputs; ++v, output += kLanes) {
    const int n = p.n_outputs - output;
    const Vec bias = p.bias ? load(p.bias + output, n) : Vec{};
    for (int t = 0; t < n_tokens; ++t) {
      float* out = p.out.at<float>(first_token + t) + output;
      store(out, sums[t * n_vectors + v] + (p.adds ? bias + load(out, n) : bias), n);
    }
  }
}

}  // namespace
}  // namespace kvext::cpu
