// softmax(scale * q . K) V over pages, where each query token names its row and its keys.
//   q, out      [n_tokens, n_heads, head_dim]
//   page_table  [n_rows, table_width]; a bad row, length or page gives NaN and is never followed
// Split-KV in three launches. The first lists the splits that the rows really have, and a recorded
// step needs it only once for all layers that share a page table. In the second, as many blocks as
// the device can run at once work through that list. The third merges each query's splits by
// log-sum-exp. Lengths are read on the device, so nothing waits for the host, a graph can replay
// it, and a row's result is independent of its batch.
// The second launch does most of the work, and is bound by memory (attention_mma.cu), or by
// arithmetic for large query groups without tensor cores (attention_plain.cu).
#include "cuda/attention.cuh"

namespace kvext::cuda {
namespace {

constexpr int kPerLane = kPiece / kWarpSize;
constexpr int64_t kMostWorkspaceBytes = 64 << 20;  // a larger batch runs in parts

constexpr int kMostListingThreads = 1024;

// Returns the split of a token's keys with that index, not yet shared with any other token. The
// split has no keys if the row ends before it.
__device__ Split split_of(const Attention& a, int token, int index) {
  const KeySpan span = a.span(token);
  const int n_keys = span.end - span.begin, shift = split_shift(n_keys);
  const int64_t n_before = min(int64_t{index} << shift, int64_t{n_keys});
  const int n_own = min(int64_t{1} << shift, n_keys - n_before);
  return {token, index, a.rows ? a.rows[token] : token, int(span.begin + n_before), n_own, 1, 0};
}

__device__ bool have_the_same_keys(const SplitAttention& a, const Split& one, const Split& other) {
  if (one.begin != other.begin || one.n_keys != other.n_keys) return false;
  const int32_t* ours = a.page_table + one.row * a.table_stride;
  const int32_t* theirs = a.page_table + other.row * a.table_stride;
  const int last = a.page_size.quotient(one.begin + one.n_keys - 1);
  if (ours[last] != theirs[last]) return false;
  // The other pages have no early exit, so that their loads are in flight together.
  bool differs = false;
#pragma unroll 4
  for (int i = a.page_size.quotient(one.begin); i < last; ++i) differs |= ours[i] != theirs[i];
  return !differs;
}

// Tokens form groups of `n_together`. Adds to the split the later tokens of its group that read the
// same keys. Returns false if an earlier token of the group lists this split.
__device__ bool join_neighbours(const SplitAttention& a, int n_together, Split& split) {
  const int first = split.token - split.token % n_together;
#pragma unroll 1
  for (int other = first; other < min(first + n_together, a.n_tokens); ++other) {
    if (other == split.token || !have_the_same_keys(a, split, split_of(a, other, split.index))) {
      continue;
    }
    if (other < split.token) return false;
    split.distances |= uint64_t(other - split.token) << 4 * split.n_tokens++;
  }
  return true;
}

// Lists the splits, in a single block that is bound by latency. Each token has 2^lanes_shift
// threads for its splits.
__global__ void __launch_bounds__(kMostListingThreads)
    list_splits(SplitAttention a, int n_together, int lanes_shift) {
  int& count = shared_memory<int>();
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  const int n_lanes = 1 << lanes_shift;
  for (int token = threadIdx.x >> lanes_shift; token < a.n_tokens;
       token += blockDim.x >> lanes_shift) {
    for (int index = threadIdx.x & (n_lanes - 1);; index += n_lanes) {
      Split split = split_of(a, token, index);
      if (split.n_keys == 0) break;
      if (join_neighbours(a, n_together, split)) a.list->splits()[atomicAdd(&count, 1)] = split;
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) a.list->count = count;
}

struct Shared {
  float values[kWarps][kPiece];
  float totals[kWarps];
};

// Merges the splits. A block computes one piece of one query's result, and its warps divide the
// splits among them.
template <class Q>
__global__ void merge_splits(Attention a, States states) {
  const int dim = states.head_dim, n_pieces = (dim + kPiece - 1) / kPiece;
  const int query = blockIdx.x / n_pieces, first = blockIdx.x % n_pieces * kPiece;
  const int token = query / a.n_heads, head = query % a.n_heads, width = min(kPiece, dim - first);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const KeySpan span = a.span(token);
  const int n_splits = count_splits(span.end - span.begin);
  float top = a.sinks ? a.sinks[head] : kLowest;
  for (int split = lane; split < n_splits; split += kWarpSize) {
    top = fmaxf(top, states.at(query, split)[dim]);
  }
  top = lane_max(top);

  float sums[kPerLane] = {}, total = span.pages ? 0 : kNan;
#pragma unroll 4
  for (int split = warp; split < n_splits; split += kWarps) {
    const float* state = states.at(query, split);
    const float rescale = expf(state[dim] - top);
    total += rescale * state[dim + 1];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (i * kWarpSize + lane < width) sums[i] += rescale * state[first + i * kWarpSize + lane];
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

// Returns the most splits of any row that the table has room for. That need not be the longest row:
// a row that is just short enough to get the next smaller split size can have more.
int most_splits(const Attention& a) {
  const bool spans_a_window = a.window > 0 && !a.kv_ends && !a.seen;
  const int64_t limit = spans_a_window ? a.window : std::numeric_limits<int>::max();
  const int64_t n_keys = std::min(a.capacity(), limit);
  const int shift = split_shift(n_keys);
  return std::max(count_splits(n_keys), shift > split_shift(0) ? 1 << (shift - 4) : 1);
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
  if (a.kv_ends) a.kv_ends += first;
  if (a.seen) a.seen += first * a.n_seen_words, a.seen_starts += first;
  if (a.rows) {
    a.rows += first;
  } else {
    a.page_table += first * a.table_stride, a.n_rows -= first;
  }
  a.n_tokens = std::min<int64_t>(n_tokens, a.n_tokens - first);
  return a;
}

// Returns whether the two have the same splits.
bool have_the_same_rows(const Attention& a, const Attention& b) {
  const auto rows = [](const Attention& x) {
    return std::tie(x.page_table, x.kv_lens, x.kv_starts, x.kv_ends, x.seen_starts, x.rows,
                    x.table_stride, x.n_tokens, x.n_rows, x.table_width, x.window,
                    x.pool.page_size);
  };
  return rows(a) == rows(b);
}

// Finds the list that an earlier launch of the plan has made, or else adds a launch that makes it.
void find_list(Plan& plan, SplitAttention& a, int n_together) {
  for (const ListedSplits& listed : plan.listed_splits) {
    if (listed.n_together == n_together && have_the_same_rows(listed.of, a)) {
      a.list = listed.list;
      return;
    }
  }
  const int most = a.states.n_splits;
  a.list = reinterpret_cast<SplitList*>(plan.scratch<Split>(1 + int64_t{a.n_tokens} * most));
  plan.keep_scratch();
  plan.listed_splits.push_back({a, n_together, a.list});
  int shift = 0;
  while (1 << shift < most && int64_t{a.n_tokens} << (shift + 1) <= kMostListingThreads) ++shift;
  const int n_threads = threads_for(int64_t{a.n_tokens} << shift, kMostListingThreads);
  add_launch(plan, {1, sizeof(int), n_threads}, list_splits, a, n_together, shift);
}

void add_part(Plan& plan, const Attention& part) {
  // The tensor-core kernel has no registers to spare for a mask.
  const bool is_fast = plan.fast.attention && !part.seen && fits_tensor_cores(part);
  const int n_queries = is_fast ? kTensorCoreQueries : kPlainQueries;
  SplitAttention a{part};
  a.states = {nullptr, most_splits(a), a.pool.head_dim};
  a.page_size = Divisor(a.pool.page_size);
  a.group_size = Divisor(a.group());
  a.parts_of_group = Divisor(ceil_div(a.group(), n_queries));
  a.parts_of_split = Divisor(a.parts_of_group.value() * a.pool.n_kv_heads);
  a.most_tasks = int64_t{a.n_tokens} * a.states.n_splits * a.parts_of_split.value();
  if (a.sparsity.block_size) {
    const int stride = a.sparsity.stride;
    a.sparse_block = Divisor(a.sparsity.block_size);
    a.sparse_stride = Divisor(stride);
    a.sparsity.head_step = (a.sparsity.head_step % stride + int64_t{stride}) % stride;
  }
  // With block sparsity, each token has a rule of its own, so tokens do not share a split.
  find_list(plan, a, a.sparsity.block_size ? 1 : std::max(1, n_queries / a.group()));
  a.states.data = plan.scratch<float>(a.n_tokens * token_bytes(a) / sizeof(float));
  is_fast ? add_tensor_core_splits(plan, a) : add_plain_splits(plan, a);
  with_type(a.out.dtype, [&](auto out) {
    add_launch(plan, {ceil_div(a.pool.head_dim, kPiece) * a.n_tokens * a.n_heads, sizeof(Shared)},
               merge_splits<decltype(out)>, part, a.states);
  });
  plan.free_scratch();
}

}  // namespace

void add_launches(Plan& plan, const Attention& whole) {
  const int n_at_once = tokens_at_once(whole);
  for (int64_t first = 0; first < whole.n_tokens; first += n_at_once) {
    add_part(plan, part_of(whole, first, n_at_once));
  }
}

}  // namespace kvext::cuda
