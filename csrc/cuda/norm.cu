// RMSNorm, or LayerNorm if `centered`, over the last axis of x. With a float32 residual stream,
// x is first added to it and the sum is normalised. `out` may be x.
// Bound by memory, or for one token by latency. So a block takes one vector, and each thread holds
// eight elements in registers: up to a width of 8192, all is read in one round of loads.
#include "cuda/norm.cuh"

namespace kvext::cuda {
namespace {

constexpr int kMostThreads = 1024;

struct Shared {
  float sums[kWarpSize], squares[kWarpSize];
};

__device__ float block_sum(float x, float (&of_warp)[kWarpSize]) {
  const unsigned lane = threadIdx.x % kWarpSize;
  x = lane_sum(x);
  if (blockDim.x == kWarpSize) return x;
  if (lane == 0) of_warp[threadIdx.x / kWarpSize] = x;
  __syncthreads();
  return lane_sum(lane < blockDim.x / kWarpSize ? of_warp[lane] : 0);
}

template <class T>
__global__ void __launch_bounds__(kMostThreads) norm(Norm a) {
  Shared& shared = shared_memory<Shared>();
  const int token = blockIdx.x / a.n_heads, head = blockIdx.x % a.n_heads;
  const T* x = a.x.at<T>(token, head);
  float* stream = a.residual ? a.residual + int64_t{blockIdx.x} * a.width : nullptr;
  const auto read = [&](int first, float (&values)[8]) {
    const int n = a.width - first;
    const auto own = Eight<T>::load(x + first, n);
    const auto earlier = stream ? Eight<float>::load(stream + first, n) : Eight<float>{};
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = (own[i] + earlier[i]) * a.residual_scale;
  };

  const NormPiece piece(a, threadIdx.x * 8);
  float held[8];
  read(piece.first, held);
  // What a wider vector has beyond the held elements is read again in each pass.
  const auto each_piece = [&](auto body) {
    body(piece.first, held);
    for (int first = piece.first + blockDim.x * 8; first < a.width; first += blockDim.x * 8) {
      float values[8];
      read(first, values);
      body(first, values);
    }
  };

  float sum = 0, squares = 0;
  each_piece([&](int, const float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += values[i];
  });
  const float mean = a.centered ? block_sum(sum, shared.sums) / a.width : 0;
  each_piece([&](int first, const float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (first + i < a.width) squares += (values[i] - mean) * (values[i] - mean);
    }
  });
  const Moments moments = Moments::of(a, mean, block_sum(squares, shared.squares));
  each_piece([&](int first, const float (&values)[8]) {
    if (stream) Eight<float>::store(stream + first, a.width - first, values);
    (first == piece.first ? piece : NormPiece(a, first))
        .store(a.out.at<T>(token, head), values, moments);
  });
}

// Without a weight: a thread adds one element to the stream, and passes it on.
template <class T>
__global__ void add_to_stream(Norm a) {
  const int64_t vector = thread_index() / a.width, i = thread_index() % a.width;
  const int64_t token = vector / a.n_heads, head = vector % a.n_heads;
  if (token >= a.n_tokens) return;
  float& sum = a.residual[thread_index()];
  sum = (sum + widen(a.x.at<T>(token, head)[i])) * a.residual_scale;
  a.out.at<T>(token, head)[i] = narrow<T>(sum);
}

}  // namespace

void add_launches(Plan& plan, const Norm& a) {
  if (!a.weight) {
    const Grid grid{ceil_div(int64_t{a.n_tokens} * a.n_heads * a.width, kThreads)};
    return with_type(a.x.dtype,
                     [&](auto t) { add_launch(plan, grid, add_to_stream<decltype(t)>, a); });
  }
  const Grid grid{int64_t{a.n_tokens} * a.n_heads, sizeof(Shared),
                  threads_for(ceil_div(a.width, 8), kMostThreads)};
  with_type(a.x.dtype, [&](auto t) { add_launch(plan, grid, norm<decltype(t)>, a); });
}

}  // namespace kvext::cuda
