// RMSNorm, or LayerNorm if `centered`, over the last axis of x. With a float32 residual stream,
// x is first added to it and the sum is normalised. `out` may be x.
// The same kernel converts a linear kernel's inputs, after a norm or without one, because both need
// a pass over the whole vector before they can write any of it.
// Bound by memory, or for one token by latency. So a block takes one vector, and each thread holds
// eight elements in registers: up to a width of 8192, all is read in one round of loads.
#include "cuda/norm.cuh"

namespace kvext::cuda {
namespace {

constexpr int kMostThreads = 1024;

struct Shared {
  float largest[kWarpSize];  // the largest input that each warp has seen
  // The floats that `normalise` needs follow this struct.
};

template <class T>
__device__ void normalise_vector(const Norm& a) {
  const int token = blockIdx.x / a.n_heads, head = blockIdx.x % a.n_heads;
  float* stream = a.residual ? a.residual + int64_t{blockIdx.x} * a.width : nullptr;
  const auto read = [&](int first, float (&values)[8]) {
    const int n = a.width - first;
    const auto own = a.x.data ? Eight<T>::load(a.x.at<T>(token, head) + first, n) : Eight<T>{};
    const auto earlier = stream ? Eight<float>::load(stream + first, n) : Eight<float>{};
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = (own[i] + earlier[i]) * a.residual_scale;
  };
  const auto write = [&](int first, const float (&values)[8], const float (&normed)[8]) {
    if (stream && a.x.data) Eight<float>::store(stream + first, a.width - first, values);
    Eight<T>::store(a.out.at<T>(token, head) + first, a.width - first, normed);
  };
  normalise(a, reinterpret_cast<float*>(&shared_memory<Shared>() + 1), read, write);
}

// Stores eight inputs in the order that the tensor-core kernel needs for quantised weights. Inputs
// i and i + 4 form a pair, as their codes do. Each lane's 16 bytes are two pairs from the first
// half of a block of 32 inputs, and two from the second half.
__device__ void store_for_codes(__half* row, int first, const float (&x)[8]) {
  const int eight = first % kBlockInputs / 8;
  uint2* block = reinterpret_cast<uint2*>(row + first / kBlockInputs * kBlockInputs);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int lane = eight % 2 * 2 + i;
    block[2 * lane + eight / 2] = {round_to_pair<__half>(x[2 * i], x[2 * i + 4]),
                                   round_to_pair<__half>(x[2 * i + 1], x[2 * i + 5])};
  }
}

// Converts one row of x. A thread reads only the elements that it wrote in `normalise_vector`, so
// no barrier is needed between the two.
template <class T>
__device__ void convert_row(const ConvertedInputs& c) {
  const int row = blockIdx.x;
  const auto each_eight = [&](auto body) {
#pragma unroll 1
    for (int first = threadIdx.x * 8; first < c.n_padded; first += blockDim.x * 8) {
      const int n = c.n_inputs - first;
      const auto x = Eight<T>::load(c.x.at<T>(row) + first, n);
      const auto scales =
          c.input_scales ? Eight<float>::load(c.input_scales + first, n) : Eight<float>{};
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = c.input_scales ? x[i] * scales[i] : x[i];
      body(first, values);
    }
  };

  float inverse = 1;
  if (c.units) {
    float largest = 0;
    each_eight([&](int, const float (&values)[8]) {
#pragma unroll
      for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(values[i]));
    });
    float (&of_warp)[kWarpSize] = shared_memory<Shared>().largest;
    const unsigned lane = threadIdx.x % kWarpSize;
    largest = lane_max(largest);
    if (lane == 0) of_warp[threadIdx.x / kWarpSize] = largest;
    __syncthreads();
    const HalfRange range(lane_max(lane < blockDim.x / kWarpSize ? of_warp[lane] : 0));
    if (threadIdx.x == 0) c.units[row] = range.unit;
    inverse = range.inverse;
  }
  each_eight([&](int first, float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= inverse;
    if (c.is_for_codes) return store_for_codes(c.out.at<__half>(row), first, values);
    with_device_type(c.out.dtype, [&](auto t) {
      Eight<decltype(t)>::store_unclamped(c.out.at<decltype(t)>(row) + first, values);
    });
  });
}

template <class T>
__global__ void __launch_bounds__(kMostThreads) norm(Norm a, ConvertedInputs c) {
  if (a.weight) normalise_vector<T>(a);
  if (c.n_rows) convert_row<T>(c);
}

void add_vectors(Plan& plan, int64_t n_vectors, int width, Dtype dtype, const Norm& a,
                 const ConvertedInputs& c) {
  const int shared_bytes = sizeof(Shared) + norm_floats(a.width) * sizeof(float);
  const Grid grid{n_vectors, shared_bytes, threads_for(ceil_div(width, 8), kMostThreads)};
  with_type(dtype, [&](auto t) { add_launch(plan, grid, norm<decltype(t)>, a, c); });
}

// The kernel for a Norm without a weight. A thread adds one element to the residual stream, and
// copies the sum to `out`.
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
  add_vectors(plan, int64_t{a.n_tokens} * a.n_heads, a.width, a.x.dtype, a, {});
}

void add_conversion(Plan& plan, const Norm& a, const ConvertedInputs& c) {
  add_vectors(plan, c.n_rows, c.n_padded, c.x.dtype, a, c);
}

}  // namespace kvext::cuda
