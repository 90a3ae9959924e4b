// softmax(scale * q . K) V over pages, where each query token names its row and its keys.
//   q, out      [n_tokens, n_heads, head_dim]
//   page_table  [n_rows, table_width]; a bad row, length or page gives NaN and is never followed
// Split-KV: a block takes 256 keys of one KV head for four of its queries, and a second launch
// merges the splits by log-sum-exp. The grid is sized by the table's capacity and lengths are read
// on the device, so nothing waits for the host and a row's result is independent of its batch.
// Bound by memory for small query groups, and by arithmetic for large ones.
#include "cuda/device.cuh"

namespace kvext::cuda {
namespace {

constexpr int kSplitKeys = 256;
constexpr int kQueries = kWarps;  // a warp takes one query's softmax
constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// [n_tokens, n_heads, n_splits] softmaxes in progress.
struct States {
  float* data;
  int n_splits, head_dim;

  // The weighted values, then the top score and the total weight.
  __device__ float* at(int64_t query, int split) const {
    return data + (query * n_splits + split) * (head_dim + 2);
  }
};

struct Shared {
  int pages[kSplitKeys];  // of each key; -1 if it is outside the pool
  int offsets[kSplitKeys];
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
__global__ void __launch_bounds__(kThreads) attend_split(Attention a, States states) {
  const Pool& pool = a.pool;
  const int group = a.group(), n_parts = ceil_div(group, kQueries);
  // Blocks that read the same keys are neighbours, so all but one find them in L2.
  const int part = blockIdx.x % n_parts, kv_head = blockIdx.x / n_parts % pool.n_kv_heads;
  const int split = blockIdx.x / n_parts / pool.n_kv_heads % states.n_splits;
  const int token = blockIdx.x / n_parts / pool.n_kv_heads / states.n_splits;
  const KeySpan span = a.span(token);
  if (span.end - span.begin <= split * kSplitKeys) return;
  const int first_key = span.begin + split * kSplitKeys;
  const int n_keys = min(kSplitKeys, span.end - first_key);
  const int first_head = kv_head * group + part * kQueries;
  const int n_queries = min(kQueries, group - part * kQueries);
  const int64_t first_query = int64_t{token} * a.n_heads + first_head;

  Shared& shared = shared_memory<Shared>();
  for (int key = threadIdx.x; key < n_keys; key += kThreads) {
    const int page = span.pages[(first_key + key) / pool.page_size];
    shared.pages[key] = pool.has_page(page) ? page : -1;
    shared.offsets[key] = (first_key + key) % pool.page_size;
  }
  const int n_lanes = team_size(pool.head_dim), n_teams = kThreads / n_lanes;
  const int team = threadIdx.x / n_lanes, element = threadIdx.x % n_lanes * 8;
  const bool in_head = element < pool.head_dim;
  float q[kQueries][8] = {};
#pragma unroll
  for (int r = 0; r < kQueries; ++r) {
    if (r < n_queries && in_head) load8(a.q.at<Q>(token, first_head + r) + element, q[r]);
  }
  __syncthreads();

  // Every thread makes the same number of turns, because the shuffles need whole warps.
  for (int key = team; key - team < n_keys; key += n_teams) {
    const int page = key < n_keys ? shared.pages[key] : -1;
    float k[8] = {};
    if (page >= 0 && in_head) load8(pool.k.at<T>(page, kv_head, shared.offsets[key]) + element, k);
#pragma unroll
    for (int r = 0; r < kQueries; ++r) {
      if (r >= n_queries) continue;
      float dot = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) dot += q[r][i] * k[i];
      dot = lane_sum(dot, n_lanes);
      if (element == 0 && key < n_keys) shared.weights[r][key] = page >= 0 ? dot * a.scale : kNan;
    }
  }
  __syncthreads();

  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  if (warp < n_queries) {
    float* scores = shared.weights[warp];
    float top = kLowest, total = 0;
    for (int key = lane; key < n_keys; key += kWarpSize) {
      if (!a.sparsity.sees(first_head + warp, span.end - 1, first_key + key)) {
        scores[key] = -kInfinity;
      }
      top = fmaxf(top, scores[key]);
    }
    top = lane_max(top);
    for (int key = lane; key < n_keys; key += kWarpSize) {
      total += scores[key] = expf(scores[key] - top);
    }
    total = lane_sum(total);
    float* state = states.at(first_query + warp, split);
    if (lane == 0) state[pool.head_dim] = top, state[pool.head_dim + 1] = total;
  }
  __syncthreads();

  float sums[kQueries][8] = {};
  for (int key = team; key < n_keys && in_head; key += n_teams) {
    if (shared.pages[key] < 0) continue;
    float v[8];
    load8(pool.v.at<T>(shared.pages[key], kv_head, shared.offsets[key]) + element, v);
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
    states.at(first_query + r, split)[i] = sum;
  }
}

// A block takes one query.
template <class Q>
__global__ void merge_splits(Attention a, States states) {
  const int token = blockIdx.x / a.n_heads, head = blockIdx.x % a.n_heads, dim = states.head_dim;
  const KeySpan span = a.span(token);
  const int n_splits = ceil_div(span.end - span.begin, kSplitKeys);
  float top = kLowest;
  for (int split = 0; split < n_splits; ++split) {
    top = fmaxf(top, states.at(blockIdx.x, split)[dim]);
  }
  for (int i = threadIdx.x; i < dim; i += kThreads) {
    float sum = 0, total = span.pages ? 0 : kNan;
    for (int split = 0; split < n_splits; ++split) {
      const float* state = states.at(blockIdx.x, split);
      const float fade = expf(state[dim] - top);
      sum += fade * state[i], total += fade * state[dim + 1];
    }
    a.out.at<Q>(token, head)[i] = narrow<Q>(total == 0 ? 0 : sum / total);
    if (i == 0 && a.lse) a.lse[blockIdx.x] = top + logf(total);
  }
}

}  // namespace

void launch(const Stream& stream, const Attention& a) {
  const int64_t limit = a.window > 0 ? a.window : std::numeric_limits<int>::max();
  const int n_splits = ceil_div(std::min(a.capacity(), limit), kSplitKeys);
  const int64_t n_queries = int64_t{a.n_tokens} * a.n_heads;
  const int64_t bytes = n_queries * n_splits * (a.pool.head_dim + 2) * sizeof(float);
  const States states{static_cast<float*>(stream.workspace(bytes)), n_splits, a.pool.head_dim};
  const int64_t n_blocks =
      ceil_div(a.group(), kQueries) * a.pool.n_kv_heads * n_splits * a.n_tokens;
  with_types(a.q.dtype, a.pool.dtype, [&](auto q, auto t) {
    launch_grid(stream, n_blocks, sizeof(Shared), attend_split<decltype(q), decltype(t)>, a,
                states);
    launch_grid(stream, n_queries, 0, merge_splits<decltype(q)>, a, states);
  });
}

}  // namespace kvext::cuda
