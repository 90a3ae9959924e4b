// The last stage of a norm, once a vector's mean and spread are known.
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
    return (x - mean) * scale * weight + bias;
  }
};

// The weights and biases of eight elements, from `first` on.
struct NormPiece {
  __device__ NormPiece(const Norm& norm, int first)
      : first(first),
        n(norm.width - first),
        weights(Eight<float>::load(norm.weight + first, n)),
        biases(norm.bias ? Eight<float>::load(norm.bias + first, n) : Eight<float>{}) {}

  template <class T, class Values>
  __device__ void store(T* vector, const Values& x, Moments moments) const {
    float y[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) y[i] = moments.normed(x[i], weights[i], biases[i]);
    Eight<T>::store(vector + first, n, y);
  }

  int first, n;
  Eight<float> weights, biases;
};

}  // namespace kvext::cuda
