// What the kernels share: element types, warp sums and the shape of a launch.
#pragma once

#include <platform.cuh>

#include <limits>
#include <type_traits>

namespace kvext::cuda {

constexpr int kWarpSize = 32, kThreads = 128, kWarps = kThreads / kWarpSize;
constexpr unsigned kWholeWarp = 0xffffffff;

__device__ inline float widen(float x) { return x; }
__device__ inline float widen(__half x) { return __half2float(x); }
__device__ inline float widen(__nv_bfloat16 x) { return __bfloat162float(x); }

// float16 saturates: one infinite key would turn its whole row into NaN.
template <class T>
__device__ inline T narrow(float x) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(x > 65504.0f ? 65504.0f : x < -65504.0f ? -65504.0f : x);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(x);
  } else {
    return x;
  }
}

// Eight elements, in 16-byte loads.
template <class T>
__device__ inline void load8(const T* from, float (&to)[8]) {
  uint4 pieces[sizeof(T) / 2];
#pragma unroll
  for (int i = 0; i < int(sizeof(T)) / 2; ++i) pieces[i] = reinterpret_cast<const uint4*>(from)[i];
  T elements[8];
  memcpy(static_cast<void*>(elements), pieces, sizeof pieces);
#pragma unroll
  for (int i = 0; i < 8; ++i) to[i] = widen(elements[i]);
}

// The sum over each aligned run of `n_lanes` lanes, a power of two. The whole warp must call it.
__device__ inline float lane_sum(float x, int n_lanes = kWarpSize) {
  for (int step = n_lanes / 2; step > 0; step /= 2) x += __shfl_xor_sync(kWholeWarp, x, step);
  return x;
}

__device__ inline float lane_max(float x, int n_lanes = kWarpSize) {
  for (int step = n_lanes / 2; step > 0; step /= 2) {
    x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, step));
  }
  return x;
}

__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

template <class... Arguments>
void launch_grid(const Stream& stream, int64_t n_blocks, int shared_bytes,
                 void (*kernel)(Arguments...), Arguments... arguments) {
  if (n_blocks > std::numeric_limits<int>::max()) {
    throw std::length_error("the call needs " + std::to_string(n_blocks) +
                            " CUDA blocks, but a launch takes under 2^31: split it");
  }
  if (n_blocks > 0) launch_blocks(stream, n_blocks, kThreads, shared_bytes, kernel, arguments...);
}

// Calls `body` with a value of the element type.
template <class Body>
void with_type(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat16) return body(__half{});
  if (dtype == Dtype::kBFloat16) return body(__nv_bfloat16{});
  body(float{});
}

// The same for activations and pages, where activations are float32 or of the pages' type.
template <class Body>
void with_types(Dtype activations, Dtype pages, Body body) {
  with_type(pages, [&](auto t) { activations == pages ? body(t, t) : body(float{}, t); });
}

}  // namespace kvext::cuda
