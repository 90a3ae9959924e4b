// One split of attention without tensor cores, for any type and head size.
// Bound by memory for small query groups, and by arithmetic for large ones.
#include "cuda/attention.cuh"

namespace kvext::cuda {
namespace {

constexpr int kQueries = kWarps;  // a warp takes one query's softmax

struct Shared {
  KeyOffsets offsets;
  float weights[kQueries][kSplitKeys];
  float values[kQueries][kThreads * 8];
};

// A team of lanes takes one key at a time, each lane eight elements of the head.
__device__ int team_size(int head_dim) {
  int size = 1;
  while (size * 8 < head_dim) size *= 2;
  return size;
}

template <class Q, class T>
__global__ void __launch_bounds__(kThreads) attend_plainly(Attention a, States states) {
  const Pool& pool = a.pool;
  const Split<kQueries> split(a, states);
  const int n_keys = split.n_keys, n_queries = split.n_queries;
  if (n_keys <= 0) return;

  Shared& shared = shared_memory<Shared>();
  shared.offsets.locate(pool, split);
  const int n_lanes = team_size(pool.head_dim), n_teams = kThreads / n_lanes;
  const int team = threadIdx.x / n_lanes, element = threadIdx.x % n_lanes * 8;
  const bool in_head = element < pool.head_dim;
  float q[kQueries][8] = {};
#pragma unroll
  for (int r = 0; r < kQueries; ++r) {
    if (r < n_queries && in_head)
      load8(a.q.at<Q>(split.token, split.first_head + r) + element, q[r]);
  }
  __syncthreads();

  // Every thread makes the same number of turns, because the shuffles need whole warps.
  for (int key = team; key - team < n_keys; key += n_teams) {
    const int64_t offset = shared.offsets.k[key];
    float k[8] = {};
    if (offset >= 0 && in_head)
      load8(reinterpret_cast<const T*>(pool.k.data + offset) + element, k);
#pragma unroll
    for (int r = 0; r < kQueries; ++r) {
      if (r >= n_queries) continue;
      float dot = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) dot += q[r][i] * k[i];
      dot = lane_sum(dot, n_lanes);
      if (element == 0) shared.weights[r][key] = offset >= 0 ? dot * a.scale : kNan;
    }
  }
  __syncthreads();

  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  if (warp < n_queries) {
    float* scores = shared.weights[warp];
    float top = kLowest, total = 0;
    for (int key = lane; key < n_keys; key += kWarpSize) {
      if (!a.sparsity.sees(split.first_head + warp, split.span.end - 1, split.position(key))) {
        scores[key] = -kInfinity;
      }
      top = fmaxf(top, scores[key]);
    }
    top = lane_max(top);
    for (int key = lane; key < n_keys; key += kWarpSize) {
      total += scores[key] = expf(scores[key] - top);
    }
    total = lane_sum(total);
    float* state = split.state(a, states, warp);
    if (lane == 0) state[pool.head_dim] = top, state[pool.head_dim + 1] = total;
  }
  __syncthreads();

  float sums[kQueries][8] = {};
  for (int key = team; key < n_keys && in_head; key += n_teams) {
    if (shared.offsets.v[key] < 0) continue;
    float v[8];
    load8(reinterpret_cast<const T*>(pool.v.data + shared.offsets.v[key]) + element, v);
#pragma unroll
    for (int r = 0; r < kQueries; ++r) {
      const float weight = r < n_queries ? shared.weights[r][key] : 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[r][i] += weight * v[i];
    }
  }
#pragma unroll
  for (int r = 0; r < kQueries; ++r) {
#pragma unroll
    for (int i = 0; i < 8; ++i) shared.values[r][threadIdx.x * 8 + i] = sums[r][i];
  }
  __syncthreads();

  for (int index = threadIdx.x; index < n_queries * pool.head_dim; index += kThreads) {
    const int r = index / pool.head_dim, i = index % pool.head_dim;
    float sum = 0;
    for (int t = 0; t < n_teams; ++t) sum += shared.values[r][t * n_lanes * 8 + i];
    split.state(a, states, r)[i] = sum;
  }
}

}  // namespace

void launch_plain_splits(const Stream& stream, const Attention& a, const States& states) {
  with_types(a.q.dtype, a.pool.dtype, [&](auto q, auto t) {
    launch_grid(stream, Split<kQueries>::count(a, states), sizeof(Shared),
                attend_plainly<decltype(q), decltype(t)>, a, states);
  });
}

}  // namespace kvext::cuda
