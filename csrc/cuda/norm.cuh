// The parts of a norm that several kernels use.
#pragma once

#include "cuda/device.cuh"

namespace kvext::cuda {

struct Moments {
  float mean, scale;

  // `squares` is the sum of the squared distances from the mean.
  __device__ static Moments of(const Norm& norm, float mean, float squares) {
    return {mean, rsqrtf(squares / norm.width + norm.eps)};
  }

  __device__ float normed(float x, float weight, float bias) const {
    return fmaf((x - mean) * scale, weight, bias);
  }
};

// A warp takes a chunk of a vector at a time, and each lane eight of its elements.
constexpr int kChunkWidth = kWarpSize * 8;

// Returns how many floats of shared memory `normalise` needs.
KVEXT_BOTH inline int norm_floats(int width) { return 2 * ceil_div(width, kChunkWidth); }

// Normalises one vector with the whole block. Each chunk is summed alone, and then the chunks' sums
// are added in a fixed order, so the result is the same for any size of block.
//   read(first, values)           loads the eight elements from `first` on, with zeros past the end
//   write(first, values, normed)  receives those elements and their normalised values
template <class Read, class Write>
__device__ void normalise(const Norm& norm, float* shared, Read read, Write write) {
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int n_chunks = norm_floats(norm.width) / 2;
  const auto load_gains = [&](int first, Eight<float>& weights, Eight<float>& biases) {
    weights = Eight<float>::load(norm.weight + first, norm.width - first);
    biases = norm.bias ? Eight<float>::load(norm.bias + first, norm.width - first) : Eight<float>{};
  };
  // A thread's first eight elements stay in registers. Any others are read again in each pass.
  float held[8];
  Eight<float> weights, biases;
  read(threadIdx.x * 8, held);
  load_gains(threadIdx.x * 8, weights, biases);
  const auto each_chunk = [&](auto body) {
#pragma unroll 1
    for (int chunk = warp; chunk < n_chunks; chunk += blockDim.x / kWarpSize) {
      const int first = chunk * kChunkWidth + lane * 8;
      float values[8];
      memcpy(values, held, sizeof held);
      if (chunk != warp) read(first, values);
      body(chunk, first, values);
    }
  };
  const auto total = [&](float* of_chunk, auto add) {
    each_chunk([&](int chunk, int first, const float (&values)[8]) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) sum = first + i < norm.width ? add(sum, values[i]) : sum;
      sum = lane_sum(sum);
      if (lane == 0) of_chunk[chunk] = sum;
    });
    __syncthreads();
    float sum = 0;
#pragma unroll 1
    for (int chunk = lane; chunk < n_chunks; chunk += kWarpSize) sum += of_chunk[chunk];
    return lane_sum(sum);
  };

  float mean = 0;
  if (norm.centered) mean = total(shared, [](float sum, float x) { return sum + x; }) / norm.width;
  const auto add_square = [&](float sum, float x) { return fmaf(x - mean, x - mean, sum); };
  const Moments moments = Moments::of(norm, mean, total(shared + n_chunks, add_square));
  each_chunk([&](int chunk, int first, const float (&values)[8]) {
    if (chunk != warp) load_gains(first, weights, biases);
    float normed[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) normed[i] = moments.normed(values[i], weights[i], biases[i]);
    write(first, values, normed);
  });
}

// A linear kernel's inputs, converted to the type and the order that it multiplies. Each row is
// padded with zeros.
struct ConvertedInputs {
  Heads out, x;
  const float* input_scales;  // [n_inputs], which x is multiplied by; or null
  // [n_rows], if `out` is float16: the power of two that each row is divided by, so that it cannot
  // overflow.
  float* units;
  int n_rows, n_inputs, n_padded;
  bool is_for_codes;  // whether each block of 32 inputs takes the order of quantised weights
};

// Adds one launch that applies the norm, if that has a weight, and then converts the inputs.
void add_conversion(Plan&, const Norm&, const ConvertedInputs&);

}  // namespace kvext::cuda
