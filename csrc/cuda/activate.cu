// The MLP's activation.
//   x  [n_tokens, 2 * width], gates first; or [n_tokens, width] if the activation has no gate
// Bound by memory: a thread takes eight outputs.
#include "cuda/activate.cuh"

namespace kvext::cuda {
namespace {

template <class T>
__global__ void activate(Activate a) {
  const int n_pieces = ceil_div(a.width, 8);
  const int64_t token = thread_index() / n_pieces;
  if (token >= a.n_tokens) return;
  const int first = thread_index() % n_pieces * 8, n = a.width - first;
  const T* x = a.x.at<T>(token) + first;
  const auto gates = Eight<T>::load(x, n),
             ups = is_gated(a) ? Eight<T>::load(x + a.width, n) : Eight<T>{};
  float y[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) y[i] = activated(a, gates[i], ups[i]);
  Eight<T>::store(a.out.at<T>(token) + first, n, y);
}

}  // namespace

void add_launches(Plan& plan, const Activate& a) {
  with_type(a.x.dtype, [&](auto t) {
    add_launch(plan, {ceil_div(a.n_tokens * ceil_div(a.width, 8), kThreads)}, activate<decltype(t)>,
               a);
  });
}

}  // namespace kvext::cuda
