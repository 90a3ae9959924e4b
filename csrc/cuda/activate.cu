// The MLP's activation.
//   x  [n_tokens, 2 * width], gates first; or [n_tokens, width] if the activation has no gate
// Bound by memory: a thread takes one output.
#include "cuda/device.cuh"

namespace kvext::cuda {
namespace {

__device__ float times_sigmoid(float x, float of) { return x / (1 + expf(-of)); }

template <class T>
__global__ void activate(Activate a) {
  const int64_t token = thread_index() / a.width, i = thread_index() % a.width;
  if (token >= a.n_tokens) return;
  const T* x = a.x.at<T>(token);
  float y = widen(x[i]);
  if (a.kind == Activation::kGatedSilu) {
    y = times_sigmoid(y, y) * widen(x[a.width + i]);
  } else if (a.kind == Activation::kGeluTanh) {
    y = times_sigmoid(y, 1.5957691216f * (y + 0.044715f * y * y * y));
  } else {
    const float up = widen(x[a.width + i]), limit = a.limit;
    y = y > limit ? limit : y;
    y = times_sigmoid(y, 1.702f * y) * ((up > limit ? limit : up < -limit ? -limit : up) + 1);
  }
  a.out.at<T>(token)[i] = narrow<T>(y);
}

}  // namespace

void launch(const Stream& stream, const Activate& a) {
  with_type(a.x.dtype, [&](auto t) {
    launch_grid(stream, ceil_div(int64_t{a.n_tokens} * a.width, kThreads), 0, activate<decltype(t)>,
                a);
  });
}

}  // namespace kvext::cuda
