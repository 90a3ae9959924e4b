// RMSNorm, or LayerNorm if `centered`, over the last axis of x. With a float32 residual stream,
// x is first added to it and the sum is normalised. `out` may be x.
// Bound by memory, or for one token by the launch: a block takes one vector.
#include "cuda/device.cuh"

namespace kvext::cuda {
namespace {

struct Shared {
  float sums[kWarps], squares[kWarps];
};

__device__ float block_sum(float x, float (&of_warp)[kWarps]) {
  x = lane_sum(x);
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = x;
  __syncthreads();
  float total = 0;
  for (int warp = 0; warp < kWarps; ++warp) total += of_warp[warp];
  return total;
}

template <class T>
__global__ void norm(Norm a) {
  Shared& shared = shared_memory<Shared>();
  const int token = blockIdx.x / a.n_heads, head = blockIdx.x % a.n_heads;
  const T* x = a.x.at<T>(token, head);
  float* stream = a.residual ? a.residual + int64_t{blockIdx.x} * a.width : nullptr;
  const auto value = [&](int i) { return stream ? stream[i] : widen(x[i]); };

  float sum = 0, squares = 0;
  for (int i = threadIdx.x; i < a.width; i += kThreads) {
    if (stream) stream[i] += widen(x[i]);
    sum += value(i);
  }
  const float mean = a.centered ? block_sum(sum, shared.sums) / a.width : 0;
  for (int i = threadIdx.x; i < a.width; i += kThreads) {
    squares += (value(i) - mean) * (value(i) - mean);
  }
  const float scale = 1 / sqrtf(block_sum(squares, shared.squares) / a.width + a.eps);
  for (int i = threadIdx.x; i < a.width; i += kThreads) {
    const float y = (value(i) - mean) * scale * a.weight[i];
    a.out.at<T>(token, head)[i] = narrow<T>(a.bias ? y + a.bias[i] : y);
  }
}

}  // namespace

void launch(const Stream& stream, const Norm& a) {
  with_type(a.x.dtype, [&](auto t) {
    launch_grid(stream, int64_t{a.n_tokens} * a.n_heads, sizeof(Shared), norm<decltype(t)>, a);
  });
}

}  // namespace kvext::cuda
