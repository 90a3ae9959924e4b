// softmax(scale * q . K) V over pages, where each query token names its row and its keys.
//   q, out      [n_tokens, n_heads, head_dim]
//   page_table  [n_rows, table_width]; a bad row, length or page gives NaN and is never followed
// Split-KV: one launch attends to 256 keys a block, and a second merges the splits by log-sum-exp.
// The grid is sized by the table's capacity and lengths are read on the device, so nothing waits
// for the host, a graph can replay it, and a row's result is independent of its batch.
#include "cuda/attention.cuh"

namespace kvext::cuda {
namespace {

constexpr int kPerLane = kMaxHeadDim / kWarpSize;

struct Shared {
  float values[kWarps][kMaxHeadDim];
  float totals[kWarps];
};

// A block takes one query, and its warps take the splits in turn.
template <class Q>
__global__ void merge_splits(Attention a, States states) {
  const int token = blockIdx.x / a.n_heads, head = blockIdx.x % a.n_heads, dim = states.head_dim;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const KeySpan span = a.span(token);
  const int n_splits = ceil_div(span.end - span.begin, kSplitKeys);
  float top = kLowest;
  for (int split = lane; split < n_splits; split += kWarpSize) {
    top = fmaxf(top, states.at(blockIdx.x, split)[dim]);
  }
  top = lane_max(top);

  float sums[kPerLane] = {}, total = span.pages ? 0 : kNan;
#pragma unroll 4
  for (int split = warp; split < n_splits; split += kWarps) {
    const float* state = states.at(blockIdx.x, split);
    const float fade = expf(state[dim] - top);
    total += fade * state[dim + 1];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (i * kWarpSize + lane < dim) sums[i] += fade * state[i * kWarpSize + lane];
    }
  }
  Shared& shared = shared_memory<Shared>();
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) shared.values[warp][i * kWarpSize + lane] = sums[i];
  if (lane == 0) shared.totals[warp] = total;
  __syncthreads();

  for (int i = threadIdx.x; i < dim; i += kThreads) {
    float sum = 0, weight = 0;
    for (int w = 0; w < kWarps; ++w) sum += shared.values[w][i], weight += shared.totals[w];
    a.out.at<Q>(token, head)[i] = narrow<Q>(weight == 0 ? 0 : sum / weight);
    if (i == 0 && a.lse) a.lse[blockIdx.x] = top + logf(weight);
  }
}

}  // namespace

void launch(const Stream& stream, const Attention& a) {
  const int64_t limit = a.window > 0 ? a.window : std::numeric_limits<int>::max();
  const int n_splits = ceil_div(std::min(a.capacity(), limit), kSplitKeys);
  const int64_t n_queries = int64_t{a.n_tokens} * a.n_heads;
  const int64_t bytes = n_queries * n_splits * (a.pool.head_dim + 2) * sizeof(float);
  const States states{static_cast<float*>(stream.workspace(bytes)), n_splits, a.pool.head_dim};
  if (!stream.tensor_cores || !launch_tensor_core_splits(stream, a, states)) {
    launch_plain_splits(stream, a, states);
  }
  with_type(a.q.dtype, [&](auto q) {
    launch_grid(stream, n_queries, sizeof(Shared), merge_splits<decltype(q)>, a, states);
  });
}

}  // namespace kvext::cuda
