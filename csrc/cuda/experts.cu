// The two kernels around a mixture's experts. Route picks each token's experts, and Mix adds up
// their weighted results. The experts themselves are Linear kernels.
// Both are bound by latency: a warp routes one token, and a thread adds up eight outputs.
#include "cuda/device.cuh"
#include "routing.h"

namespace kvext::cuda {
namespace {

// The team for `route_token`: one warp.
struct Warp {
  static constexpr int kSize = kWarpSize;

  __device__ uint64_t largest(uint64_t x) const {
    for (int step = kSize / 2; step > 0; step /= 2) {
      const uint64_t other = __shfl_xor_sync(kWholeWarp, static_cast<unsigned long long>(x), step);
      x = other > x ? other : x;
    }
    return x;
  }
  __device__ float sum(float x) const { return lane_sum(x); }

  int first;
};

__global__ void route(Route r) {
  const int64_t token = thread_index() / kWarpSize;
  if (token < r.n_tokens) route_token(r, token, Warp{int(threadIdx.x % kWarpSize)});
}

template <class T>
__global__ void mix(Mix m) {
  const int n_pieces = ceil_div(m.width, 8);
  const int64_t token = thread_index() / n_pieces;
  if (token >= m.n_tokens) return;
  const int first = thread_index() % n_pieces * 8, n = m.width - first;
  float totals[8] = {};
  for (int choice = 0; choice < m.n_chosen; ++choice) {
    const auto x = Eight<T>::load(m.x.at<T>(token, choice) + first, n);
#pragma unroll
    for (int i = 0; i < 8; ++i) totals[i] += m.weights[token * m.n_chosen + choice] * x[i];
  }
  Eight<T>::store(m.out.at<T>(token) + first, n, totals);
}

}  // namespace

void add_launches(Plan& plan, const Route& r) {
  add_launch(plan, {ceil_div(r.n_tokens, kWarps)}, route, r);
}

void add_launches(Plan& plan, const Mix& m) {
  const Grid grid{ceil_div(m.n_tokens * ceil_div(m.width, 8), kThreads)};
  with_type(m.x.dtype, [&](auto t) { add_launch(plan, grid, mix<decltype(t)>, m); });
}

}  // namespace kvext::cuda
