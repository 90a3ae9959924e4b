// One split of attention without tensor cores, for any type and head size.
// Bound by memory for small query groups, and by arithmetic for large ones.
#include "cuda/attention.cuh"

namespace kvext::cuda {
namespace {

constexpr int kQueries = kWarps;  // a warp takes one query's softmax
constexpr int kLoads = 4;         // keys that a team has in flight

struct Shared {
  KeyOffsets offsets;
  float weights[kQueries][kChunkKeys];
  float fades[kQueries];  // what this chunk's top score does to the sums of those before
  float values[kQueries][kThreads * 8];
};

// A team of lanes takes one key at a time, each lane eight elements of the head.
__device__ int team_size(int head_dim) {
  int size = 1;
  while (size * 8 < min(head_dim, kPiece)) size *= 2;
  return size;
}

// Of the split's key or value at that index: 1 unless it is int8, and NaN for a missing key.
template <class T>
__device__ float scale_of(const Pool& pool, const Split<kQueries>& split, bool is_v, int key) {
  if constexpr (!std::is_same_v<T, int8_t>) return 1;
  const int position = split.begin + key, page = split.span.pages[position / pool.page_size];
  if (!pool.has_page(page)) return kNan;
  return *pool.scale_at(is_v, pool.scale_offset(page, split.kv_head, position % pool.page_size));
}

// This lane's part of the keys or values `first`, `first + step` and so on; zeros for a missing
// one.
template <class T>
__device__ void load_heads(Eight<T> (&to)[kLoads], const Pool& pool, const char* pages,
                           const int64_t* offsets, int first, int step, int element) {
#pragma unroll
  for (int j = 0; j < kLoads; ++j) {
    const int key = first + j * step;
    const int64_t offset = key < kChunkKeys && element < pool.head_dim ? offsets[key] : -1;
    to[j] = {};
    if (offset >= 0) to[j] = Eight<T>::load(reinterpret_cast<const T*>(pages + offset) + element);
  }
}

// A wide head has a block for each piece of V, and each of those goes over all the pieces of K.
template <class Q, class T>
__global__ void __launch_bounds__(kThreads, 3) attend_plainly(Attention a, States states) {
  const Pool& pool = a.pool;
  const int n_pieces = (pool.head_dim + kPiece - 1) / kPiece, own = blockIdx.x % n_pieces * kPiece;
  const Split<kQueries> split(a, states, blockIdx.x / n_pieces);
  const int n_queries = split.n_queries;
  if (split.n_keys <= 0) return;

  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int n_lanes = team_size(pool.head_dim), n_teams = kThreads / n_lanes;
  const int team = threadIdx.x / n_lanes, element = threadIdx.x % n_lanes * 8;
  float sums[kQueries][8] = {}, top = kLowest, total = 0;
  Eight<T> heads[kLoads];
  for (int chunk = 0; chunk < split.n_keys; chunk += kChunkKeys) {
    if (chunk) __syncthreads();
    shared.offsets.locate(pool, split, chunk);
    __syncthreads();
    const int n_keys = min(kChunkKeys, split.n_keys - chunk);

    // Every thread makes the same number of turns, because the shuffles need whole warps.
    for (int at = element; at - element < pool.head_dim; at += kPiece) {
      Eight<Q> q[kQueries] = {};
#pragma unroll
      for (int r = 0; r < kQueries; ++r) {
        if (r < n_queries && at < pool.head_dim) {
          q[r] = Eight<Q>::load(a.q.at<Q>(split.token_of(r), split.head_of(r)) + at);
        }
      }
      for (int first = 0; first < n_keys; first += kLoads * n_teams) {
        load_heads(heads, pool, pool.k.data, shared.offsets.k, first + team, n_teams, at);
#pragma unroll
        for (int r = 0; r < kQueries; ++r) {
          if (r >= n_queries) break;
          float dots[kLoads] = {};
#pragma unroll
          for (int j = 0; j < kLoads; ++j) {
#pragma unroll
            for (int i = 0; i < 8; ++i) dots[j] += q[r][i] * heads[j][i];
          }
          // The keys' shuffles go side by side, so that each need not wait for the one before.
          for (int step = n_lanes / 2; step > 0; step /= 2) {
#pragma unroll
            for (int j = 0; j < kLoads; ++j) dots[j] += __shfl_xor_sync(kWholeWarp, dots[j], step);
          }
#pragma unroll
          for (int j = 0; j < kLoads; ++j) {
            const int key = first + j * n_teams + team;
            if (element != 0 || key >= n_keys) continue;
            const float score = shared.offsets.k[key] >= 0 ? dots[j] * a.scale : kNan;
            shared.weights[r][key] = at ? shared.weights[r][key] + score : score;
          }
        }
      }
    }
    __syncthreads();

    if (warp < n_queries) {
      float* scores = shared.weights[warp];
      const float old_top = top;
      for (int key = lane; key < n_keys; key += kWarpSize) {
        scores[key] *= scale_of<T>(pool, split, false, chunk + key);
        if (!a.sparsity.sees(split.first_head + warp, split.span.end - 1,
                             split.begin + chunk + key)) {
          scores[key] = -kInfinity;
        }
        top = fmaxf(top, scores[key]);
      }
      top = lane_max(top);
      const float fade = expf(old_top - top);
      total *= fade;
      for (int key = lane; key < n_keys; key += kWarpSize) {
        total += scores[key] = expf(scores[key] - top);
        scores[key] *= scale_of<T>(pool, split, true, chunk + key);
      }
      if (lane == 0) shared.fades[warp] = fade;
    }
    __syncthreads();

#pragma unroll
    for (int r = 0; r < kQueries; ++r) {
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[r][i] *= r < n_queries ? shared.fades[r] : 0;
    }
    for (int first = team; first < n_keys; first += kLoads * n_teams) {
      load_heads(heads, pool, pool.v.data, shared.offsets.v, first, n_teams, own + element);
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        const int key = first + j * n_teams;
#pragma unroll
        for (int r = 0; r < kQueries; ++r) {
          if (r >= n_queries || key >= n_keys) continue;
          const float weight = shared.weights[r][key];
#pragma unroll
          for (int i = 0; i < 8; ++i) sums[r][i] += weight * heads[j][i];
        }
      }
    }
  }

  if (warp < n_queries && own == 0) {
    total = lane_sum(total);
    float* state = split.state(a, states, warp);
    if (lane == 0) state[pool.head_dim] = top, state[pool.head_dim + 1] = total;
  }
#pragma unroll
  for (int r = 0; r < kQueries; ++r) {
#pragma unroll
    for (int i = 0; i < 8; ++i) shared.values[r][threadIdx.x * 8 + i] = sums[r][i];
  }
  __syncthreads();

  const int width = min(kPiece, pool.head_dim - own);
  for (int index = threadIdx.x; index < n_queries * width; index += kThreads) {
    const int r = index / width, i = index % width;
    float sum = 0;
    for (int t = 0; t < n_teams; ++t) sum += shared.values[r][t * n_lanes * 8 + i];
    split.state(a, states, r)[own + i] = sum;
  }
}

}  // namespace

void add_plain_splits(Plan& plan, const Attention& a, const States& states) {
  with_types(a.q.dtype, a.pool.dtype, [&](auto q, auto t) {
    add_launch(
        plan,
        {Split<kQueries>::count(a, states) * ceil_div(a.pool.head_dim, kPiece), sizeof(Shared)},
        attend_plainly<decltype(q), decltype(t)>, a, states);
  });
}

}  // namespace kvext::cuda
