// What the two linear kernels share: how the work is split, and what becomes of the sums.
//
// A block takes 32 outputs of up to kTokens tokens, and its warps take the inputs in turn. So each
// weight is read once, and each sum has the same order whatever else is in the step. With a gated
// activation, the 32 are 16 gates and the 16 outputs that they gate.
#pragma once

#include "cuda/activate.cuh"
#include "cuda/norm.cuh"
#include "cuda/weights.cuh"

namespace kvext::cuda {

constexpr int kMostLinearThreads = 512;

using Then = FusedLinear::Then;

struct LinearShared {
  Moments moments[kMostFusedTokens];
  bool is_last;
  // Then come the warps' sums: [n_warps, kTokens, kPanelWidth].
};

// What one block leaves of one token for a fused norm.
struct alignas(8) PanelMoments {
  float sum, squares;  // the squares are about the panel's own mean, if the norm is centered
};

KVEXT_BOTH inline bool is_gated(const FusedLinear& l) {
  return l.then == Then::kActivate && is_gated(l.activate);
}

template <int kTokens>
struct Tile {
  // Neighbouring tokens seldom have the same expert, so each then has its own tile.
  KVEXT_BOTH static int size(const Linear& l) { return l.experts ? 1 : kTokens; }

  static Grid grid(const FusedLinear& l) {
    // With few panels, only large blocks keep enough loads in flight.
    const int most = l.n_panels() < 256 ? kMostLinearThreads : kMostLinearThreads / 2;
    const int n_threads =
        threads_for(ceil_div(l.n_inputs, (l.dense ? 2 : 4) * kBlockInputs) * kWarpSize, most);
    const int shared_bytes = sizeof(LinearShared) + n_threads * kTokens * sizeof(float);
    return {l.n_panels() * ceil_div(l.n_tokens, size(l)), shared_bytes, n_threads};
  }

  // Blocks that read the same weights are neighbours, so all but one find them in L2.
  __device__ explicit Tile(const FusedLinear& l) {
    const unsigned n_tiles = (l.n_tokens + size(l) - 1) / size(l);
    panel = blockIdx.x / n_tiles, first_token = blockIdx.x % n_tiles * size(l);
    n_tokens = min(size(l), l.n_tokens - first_token);
  }

  __device__ int first_x(const Linear& l) const { return first_token / l.x_repeats; }
  __device__ int n_skipped(const Linear& l) const {
    return l.expert_of(first_token) * l.n_panels() * kPanelWidth;
  }

  // Of one of the block's 32 places.
  __device__ int output(const FusedLinear& l, int place) const {
    if (!is_gated(l)) return panel * kPanelWidth + place;
    return place / 16 * l.activate.width + panel * 16 + place % 16;
  }

  __device__ float* sums(int warp, int token) const {
    float* all = reinterpret_cast<float*>(&shared_memory<LinearShared>() + 1);
    return all + (warp * kTokens + token) * kPanelWidth;
  }

  int panel, first_token, n_tokens;
};

// Calls `load` for a run of this warp's blocks of inputs, and only then `multiply` for each.
template <int kRun, int kInFlight, class Load, class Multiply>
__device__ void stream_blocks(const Linear& l, Load load, Multiply multiply) {
  const int n_blocks = ceil_div(l.n_inputs, kBlockInputs), step = blockDim.x / kWarpSize * kRun;
  for (int run = threadIdx.x / kWarpSize * kRun; run < n_blocks; run += step) {
#pragma unroll 1
    for (int first = run; first < run + kRun; first += kInFlight) {
      decltype(load(0)) loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) loaded[i] = load(first + i);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i < n_blocks) multiply(first + i, loaded[i]);
      }
    }
  }
}

// Adds a token's outputs to the residual stream. Returns, to one lane, whether that made it whole.
__device__ inline bool add_to_residual(const FusedLinear& l, PanelMoments* all, int token,
                                       int panel, float y) {
  const int lane = threadIdx.x % kWarpSize, n = min(kPanelWidth, l.n_outputs - panel * kPanelWidth);
  float* stream = l.norm.residual + int64_t{token} * l.n_outputs + panel * kPanelWidth;
  const float x = lane < n ? stream[lane] += y : 0, sum = l.norm.centered ? lane_sum(x) : 0;
  const float squares = lane_sum(lane < n ? (x - sum / n) * (x - sum / n) : 0);
  if (lane == 0) all[token * l.n_panels() + panel] = {sum, squares};
  // The fences order these writes before the count, and the count before the last block's reads.
  __threadfence();
  __syncwarp();
  const unsigned last = l.n_tokens * l.n_panels() - 1;
  if (lane != 0 || atomicInc(l.n_finished, last) != last) return false;
  __threadfence();
  return true;
}

template <class T>
__device__ void normalise_residual(const FusedLinear& l, const PanelMoments* all) {
  const Norm& norm = l.norm;
  Moments* moments = shared_memory<LinearShared>().moments;
  const int lane = threadIdx.x % kWarpSize;
  for (int token = threadIdx.x / kWarpSize; token < l.n_tokens; token += blockDim.x / kWarpSize) {
    const PanelMoments* panels = all + token * l.n_panels();
    float sum = 0, squares = 0;
    for (int p = lane; norm.centered && p < l.n_panels(); p += kWarpSize) sum += panels[p].sum;
    const float mean = lane_sum(sum) / norm.width;
#pragma unroll 4
    for (int p = lane; p < l.n_panels(); p += kWarpSize) {
      const PanelMoments own = panels[p];
      const float n = min(kPanelWidth, norm.width - p * kPanelWidth), gap = own.sum - n * mean;
      squares += own.squares + __fdividef(gap * gap, n);
    }
    squares = lane_sum(squares);
    if (lane == 0) moments[token] = Moments::of(norm, mean, squares);
  }
  __syncthreads();

  constexpr int kInFlight = 4;
  for (int first = threadIdx.x * 8; first < norm.width; first += blockDim.x * 8) {
    const NormPiece piece(norm, first);
    for (int token = 0; token < l.n_tokens; token += kInFlight) {
      Eight<float> x[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float* stream = norm.residual + int64_t{token + i} * norm.width;
        if (token + i < l.n_tokens) x[i] = Eight<float>::load(stream + first, piece.n);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (token + i < l.n_tokens)
          piece.store(norm.out.at<T>(token + i), x[i], moments[token + i]);
      }
    }
  }
}

// The whole block calls this once each warp has stored its sums. A norm needs every output, so the
// block that finishes last does it.
template <class T, int kTokens>
__device__ void finish(const FusedLinear& l, const Tile<kTokens>& tile, PanelMoments* moments) {
  LinearShared& shared = shared_memory<LinearShared>();
  if (threadIdx.x == 0) shared.is_last = false;
  __syncthreads();
  const int lane = threadIdx.x % kWarpSize, n_warps = blockDim.x / kWarpSize;
  const int output = tile.output(l, lane);
  const bool exists =
      is_gated(l) ? tile.output(l, lane % 16) < l.activate.width : output < l.n_outputs;
  for (int t = threadIdx.x / kWarpSize; t < tile.n_tokens; t += n_warps) {
    const int token = tile.first_token + t;
    float y = l.bias && exists ? l.bias[tile.n_skipped(l) + output] : 0;
    for (int warp = 0; warp < n_warps; ++warp) y += tile.sums(warp, t)[lane];
    if (exists && l.out.dtype == Dtype::kFloat32) {
      if (l.adds) y += l.out.at<float>(token)[output];
      l.out.at<float>(token)[output] = y;
    } else if (exists) {
      if (l.adds) y += widen(l.out.at<T>(token)[output]);
      l.out.at<T>(token)[output] = narrow<T>(y);
    }
    if (l.then == Then::kActivate) {
      y = activated(l.activate, y, __shfl_xor_sync(kWholeWarp, y, 16));
      if (output < l.activate.width) l.activate.out.at<T>(token)[output] = narrow<T>(y);
    } else if (l.then == Then::kNorm && add_to_residual(l, moments, token, tile.panel, y)) {
      shared.is_last = true;
    }
  }
  if (l.then != Then::kNorm) return;
  __syncthreads();
  if (shared.is_last) normalise_residual<T>(l, moments);
}

// Returns false, having added nothing, unless it has a kernel for this type and alignment.
bool add_tensor_core_linear(Plan&, const FusedLinear&);

}  // namespace kvext::cuda
