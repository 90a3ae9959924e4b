// out = f(x) * up, or just f(x) for an activation that has no gate.
//   out, x, up  [n_tokens, n_heads, width]
// Bound by memory: a thread takes eight outputs.
#include "cuda/activate.cuh"

namespace kvext::cuda {
namespace {

template <class X, class T>
__global__ void activate(Activate a) {
  const int n_pieces = ceil_div(a.width, 8);
  const int64_t token = thread_index() / n_pieces / a.n_heads,
                head = thread_index() / n_pieces % a.n_heads;
  if (token >= a.n_tokens) return;
  const int first = thread_index() % n_pieces * 8, n = a.width - first;
  const auto gates = Eight<X>::load(a.x.at<X>(token, head) + first, n);
  const auto ups = is_gated(a) ? Eight<T>::load(a.up.at<T>(token, head) + first, n) : Eight<T>{};
  float y[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) y[i] = activated(a, gates[i], ups[i]);
  Eight<T>::store(a.out.at<T>(token, head) + first, n, y);
}

}  // namespace

void add_launches(Plan& plan, const Activate& a) {
  with_type(a.out.dtype, [&](auto t) {
    using T = decltype(t);
    add_launch(plan, {ceil_div(ceil_div(a.width, 8) * a.n_tokens * a.n_heads, kThreads)},
               a.x.dtype == a.out.dtype ? activate<T, T> : activate<float, T>, a);
  });
}

}  // namespace kvext::cuda
