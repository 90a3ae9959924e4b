// The activation functions for one value, which the linear kernels also use.
#pragma once

#include "cuda/device.cuh"

namespace kvext::cuda {

KVEXT_BOTH inline bool is_gated(const Activate& a) { return a.kind != Activation::kGeluTanh; }

// The fast division gives 0 for a divisor past 2^126, where the true quotient is negligible too.
__device__ inline float times_sigmoid(float x, float of) { return __fdividef(x, 1 + expf(-of)); }

// `up` is ignored unless the activation is gated.
__device__ inline float activated(const Activate& a, float x, float up) {
  if (a.kind == Activation::kGatedSilu) return times_sigmoid(x, x) * up;
  if (a.kind == Activation::kGeluTanh || a.kind == Activation::kGatedGelu) {
    return times_sigmoid(x, 1.5957691216f * (x + 0.044715f * x * x * x)) * (is_gated(a) ? up : 1);
  }
  if (a.kind == Activation::kGatedSigmoid) return times_sigmoid(up, x);
  if (a.kind == Activation::kProduct) return x * up;
  const float limit = a.limit;
  x = x > limit ? limit : x;
  return times_sigmoid(x, 1.702f * x) * ((up > limit ? limit : up < -limit ? -limit : up) + 1);
}

}  // namespace kvext::cuda
