// What the linear kernels share: how the work is divided, and the epilogue that stores the sums.
//
// A warp multiplies one panel of 32 outputs by one tile of tokens, over one slice of the inputs.
// The slices depend on the matrix alone and are added in order, so a token's result has the same
// bits whatever else is in the step. With a gated activation, a panel is 16 gates and the 16
// outputs that they gate.
#pragma once

#include "cuda/activate.cuh"
#include "cuda/norm.cuh"

namespace kvext::cuda {

constexpr int kFewTokens = 8, kManyTokens = 64;  // the most in a small tile, and in a large one

// The tokens that a warp multiplies together. They all have the same expert.
struct alignas(16) Tile {
  int first;  // a token, or with experts a place in the sorted order
  int n_tokens, expert;
};

// A Linear as its kernels take it. `x` may be a converted copy of the caller's.
struct Product : FusedLinear {
  const float* units = nullptr;  // what each row of x has been divided by, or null
  int tile_size = 0, n_tiles = 0;
  // With experts, `tiles` is [n_tiles], where the last ones may be empty, and `order` is the tokens
  // sorted by expert. Both are null without experts, or if each token is a tile of its own.
  const Tile* tiles = nullptr;
  const int32_t* order = nullptr;
  Divisor repeats{};  // divides by `x_repeats`

  KVEXT_BOTH bool is_gated() const { return activates && cuda::is_gated(activate); }

  __device__ Tile tile(int index) const {
    if (tiles) return tiles[index];
    const int first = index * tile_size;
    return {first, min(tile_size, n_tokens - first), expert_of(first)};
  }

  __device__ int token(const Tile& tile, int index) const {
    return order ? order[tile.first + index] : tile.first + index;
  }

  __device__ int x_row(int token) const { return repeats.quotient(token); }

  // Returns how many stored outputs belong to the experts before the tile's.
  __device__ int n_skipped(const Tile& tile) const {
    return tile.expert * n_panels() * kPanelWidth;
  }

  // Returns the output at one of a panel's 32 places.
  __device__ int output(int panel, int place) const {
    if (!is_gated()) return panel * kPanelWidth + place;
    return place / 16 * activate.width + panel * 16 + place % 16;
  }
};

// The sums of one token and one panel, with a row of 32 floats for each slice.
struct SliceSums {
  const float* rows;
  int64_t stride;  // in floats
  int n_slices;
};

// Adds up a token's slices, stores the result, and applies any fused residual add or activation.
// The whole warp calls this, with a lane for each place in the panel.
__device__ inline void finish_token(const Product& p, const Tile& tile, int index, int panel,
                                    SliceSums sums) {
  const int lane = threadIdx.x % kWarpSize, token = p.token(tile, index);
  const int output = p.output(panel, lane);
  const bool exists =
      p.is_gated() ? p.output(panel, lane % 16) < p.activate.width : output < p.n_outputs;
  float y = 0;
#pragma unroll 4
  for (int slice = 0; slice < sums.n_slices; ++slice) y += sums.rows[slice * sums.stride + lane];
  const float unit = p.units ? p.units[p.x_row(token)] : 1;
  y = fmaf(y, unit, p.bias && exists ? p.bias[p.n_skipped(tile) + output] : 0);
  if (p.mask && !p.mask[token]) y = 0;
  if (exists) {
    with_device_type(p.out.dtype, [&](auto t) {
      auto& out = p.out.at<decltype(t)>(token)[output];
      if (p.adds) y += widen(out);
      out = narrow<decltype(t)>(y);
    });
    if (p.residual) p.residual[int64_t{token} * p.n_outputs + output] += y;
  }
  if (!p.activates) return;
  y = activated(p.activate, y, __shfl_xor_sync(kWholeWarp, y, 16));
  if (output >= p.activate.width) return;
  with_device_type(p.activate.out.dtype, [&](auto t) {
    p.activate.out.at<decltype(t)>(token)[output] = narrow<decltype(t)>(y);
  });
}

// The shared memory of a block whose warps take the slices of one panel and one small tile.
struct PanelShared {
  // Returns the bytes for a block of that many warps.
  static int bytes(const Product& p, int n_warps) {
    const int n_for_norms = p.n_finished ? p.n_tokens * norm_floats(p.n_outputs) : 0;
    return sizeof(PanelShared) + (n_warps * kFewTokens * kPanelWidth + n_for_norms) * sizeof(float);
  }

  // The header is followed by [n_warps, kFewTokens, kPanelWidth] sums, and then the norms' floats.
  __device__ float* sums(int warp, int token) {
    return reinterpret_cast<float*>(this + 1) + (warp * kFewTokens + token) * kPanelWidth;
  }

  alignas(16) bool is_last;
};

// Counts one token of one panel as added to the residual stream. Returns, to one lane, whether that
// was the last. The whole warp calls this.
__device__ inline bool count_as_finished(const Product& p) {
  // The fences order the warp's writes before the count, and the count before the norm's reads.
  __threadfence();
  __syncwarp();
  const unsigned last = p.n_tokens * p.n_panels() - 1;
  if (threadIdx.x % kWarpSize != 0 || atomicInc(p.n_finished, last) != last) return false;
  __threadfence();
  return true;
}

__device__ inline void normalise_residual(const Product& p) {
  PanelShared& shared = shared_memory<PanelShared>();
  const Norm& norm = p.norm;
#pragma unroll 1
  for (int token = 0; token < p.n_tokens; ++token) {
    const auto read = [&](int first, float (&values)[8]) {
      const float* stream = p.residual + int64_t{token} * norm.width;
      const auto x = Eight<float>::load(stream + first, norm.width - first);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = x[i];
    };
    const auto write = [&](int first, const float (&)[8], const float (&normed)[8]) {
      with_device_type(norm.out.dtype, [&](auto t) {
        using T = decltype(t);
        Eight<T>::store(norm.out.at<T>(token) + first, norm.width - first, normed);
      });
    };
    float* floats = shared.sums(blockDim.x / kWarpSize, 0) + token * norm_floats(norm.width);
    normalise(norm, floats, read, write);
  }
}

// The whole block calls this once each warp has stored its slice's sums in PanelShared. A norm
// needs every output, so the block that finishes last does it.
__device__ inline void finish_panel(const Product& p, const Tile& tile, int panel) {
  PanelShared& shared = shared_memory<PanelShared>();
  const int n_warps = blockDim.x / kWarpSize;
  if (threadIdx.x == 0) shared.is_last = false;
  __syncthreads();
#pragma unroll 1
  for (int index = threadIdx.x / kWarpSize; index < tile.n_tokens; index += n_warps) {
    finish_token(p, tile, index, panel, {shared.sums(0, index), kFewTokens * kPanelWidth, n_warps});
    if (p.n_finished && count_as_finished(p)) shared.is_last = true;
  }
  if (!p.n_finished) return;
  __syncthreads();
  if (shared.is_last) normalise_residual(p);
}

// The tensor-core kernel needs converted inputs to be padded to a multiple of this.
constexpr int kMostStageInputs = 128;

// x must be float32, and already multiplied by any input scales.
void add_plain_product(Plan&, const Product&);
// x must be aligned and of the dense weights' type or, for quantised weights, converted.
void add_tensor_core_product(Plan&, const Product&);

}  // namespace kvext::cuda
