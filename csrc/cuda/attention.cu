// softmax(scale * q . K) V over pages, where each query token names its row and its keys.
//   q, out      [n_tokens, n_heads, head_dim]
//   page_table  [n_rows, table_width]; a bad row, length or page gives NaN and is never followed
// Split-KV: one launch attends to a split of the keys a block, and a second merges the splits by
// log-sum-exp. The grid is sized by the table's capacity and lengths are read on the device, so
// nothing waits for the host, a graph can replay it, and a row's result is independent of its
// batch.
#include "cuda/attention.cuh"

namespace kvext::cuda {
namespace {

constexpr int kPerLane = kPiece / kWarpSize;
constexpr int64_t kMostWorkspaceBytes = 64 << 20;  // a batch that would need more goes in parts

struct Shared {
  float values[kWarps][kPiece];
  float totals[kWarps];
};

// A block takes a piece of one query's result, and its warps take the splits in turn.
template <class Q>
__global__ void merge_splits(Attention a, States states) {
  const int dim = states.head_dim, n_pieces = (dim + kPiece - 1) / kPiece;
  const int query = blockIdx.x / n_pieces, first = blockIdx.x % n_pieces * kPiece;
  const int token = query / a.n_heads, head = query % a.n_heads, width = min(kPiece, dim - first);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const KeySpan span = a.span(token);
  const int n_splits = ceil_div(span.end - span.begin, split_size(span.end - span.begin));
  float top = a.sinks ? a.sinks[head] : kLowest;
  for (int split = lane; split < n_splits; split += kWarpSize) {
    top = fmaxf(top, states.at(query, split)[dim]);
  }
  top = lane_max(top);

  float sums[kPerLane] = {}, total = span.pages ? 0 : kNan;
#pragma unroll 4
  for (int split = warp; split < n_splits; split += kWarps) {
    const float* state = states.at(query, split);
    const float fade = expf(state[dim] - top);
    total += fade * state[dim + 1];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (i * kWarpSize + lane < width) sums[i] += fade * state[first + i * kWarpSize + lane];
    }
  }
  Shared& shared = shared_memory<Shared>();
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) shared.values[warp][i * kWarpSize + lane] = sums[i];
  if (lane == 0) shared.totals[warp] = total;
  __syncthreads();

  for (int i = threadIdx.x; i < width; i += kThreads) {
    float sum = 0, weight = a.sinks ? expf(a.sinks[head] - top) : 0;
    for (int w = 0; w < kWarps; ++w) sum += shared.values[w][i], weight += shared.totals[w];
    a.out.at<Q>(token, head)[first + i] = narrow<Q>(weight == 0 ? 0 : sum / weight);
    if (first + i == 0 && a.lse) a.lse[query] = top + logf(weight);
  }
}

// Of any row that the table has room for. One just short enough for the next smaller size of split
// can have more than the longest.
int most_splits(const Attention& a) {
  const int64_t limit = a.window > 0 ? a.window : std::numeric_limits<int>::max();
  const int64_t n_keys = std::min(a.capacity(), limit), size = split_size(n_keys);
  return std::max(ceil_div(n_keys, size), size > split_size(0) ? size / 16 : 1);
}

int64_t token_bytes(const Attention& a) {
  return int64_t{a.n_heads} * most_splits(a) * (a.pool.head_dim + 2) * sizeof(float);
}

int tokens_at_once(const Attention& a) {
  const int64_t most = std::max<int64_t>(1, kMostWorkspaceBytes / token_bytes(a));
  return a.n_tokens ? ceil_div(a.n_tokens, ceil_div(a.n_tokens, most)) : 0;
}

Attention part_of(Attention a, int64_t first, int n_tokens) {
  a.q.data = a.q.at<char>(first), a.out.data = a.out.at<char>(first), a.kv_lens += first;
  if (a.lse) a.lse += first * a.n_heads;
  if (a.kv_starts) a.kv_starts += first;
  if (a.rows) {
    a.rows += first;
  } else {
    a.page_table += first * a.table_stride, a.n_rows -= first;
  }
  a.n_tokens = std::min<int64_t>(n_tokens, a.n_tokens - first);
  return a;
}

}  // namespace

int64_t workspace_bytes(const Attention& a) { return tokens_at_once(a) * token_bytes(a); }

void add_launches(Plan& plan, const Attention& whole) {
  const States states{static_cast<float*>(plan.workspace), most_splits(whole), whole.pool.head_dim};
  const int n_at_once = tokens_at_once(whole);
  for (int64_t first = 0; first < whole.n_tokens; first += n_at_once) {
    const Attention a = part_of(whole, first, n_at_once);
    if (!plan.fast.attention || !add_tensor_core_splits(plan, a, states)) {
      add_plain_splits(plan, a, states);
    }
    with_type(a.out.dtype, [&](auto out) {
      add_launch(plan, {ceil_div(a.pool.head_dim, kPiece) * a.n_tokens * a.n_heads, sizeof(Shared)},
                 merge_splits<decltype(out)>, a, states);
    });
  }
}

}  // namespace kvext::cuda
