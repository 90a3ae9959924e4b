// Splits of attention without tensor cores, for any type, head size and mask.
// Bound by memory for small query groups, and by arithmetic for large ones.
#include "cuda/attention.cuh"

namespace kvext::cuda {
namespace {

constexpr int kQueries = kPlainQueries;
static_assert(kQueries == kWarps, "a warp takes one query's softmax");
constexpr int kLoads = 4;        // keys that a team has in flight
constexpr int kChunkKeys = 256;  // a block locates this many keys, then reads them
constexpr int kBlocksPerMultiprocessor = 3;

// Stands for a hidden key's weight. Zero would not do, because the key's value may be NaN.
constexpr float kHidden = -kInfinity;

// Where each key of a chunk is, in bytes from the start of K and of V. Negative if it is past the
// split's end or its page is outside the pool.
struct KeyOffsets {
  int64_t k[kChunkKeys], v[kChunkKeys];

  // The whole block calls this, between two barriers.
  __device__ void locate(const SplitAttention& a, const Task<kQueries>& task, int first_key) {
    for (int key = threadIdx.x; key < kChunkKeys; key += kThreads) {
      const Slot slot = task.slot(a, first_key + key);
      k[key] = slot.exists ? a.pool.k.byte_offset(slot.page, task.kv_head, slot.offset) : -1;
      v[key] = slot.exists ? a.pool.v.byte_offset(slot.page, task.kv_head, slot.offset) : -1;
    }
  }
};

struct Shared {
  KeyOffsets offsets;
  float weights[kQueries][kChunkKeys];
  float rescales[kQueries];  // this chunk's factor for the sums of the earlier chunks
  float values[kQueries][kThreads * 8];
};

// A team of lanes works on one key at a time, and each lane takes eight elements of the head.
// Returns the log2 of a team's size.
__device__ int team_shift(int head_dim) {
  int shift = 0;
  while (8 << shift < min(head_dim, kPiece)) ++shift;
  return shift;
}

// Returns the scale of the split's key or value at that index: 1 unless it is int8, and NaN for a
// missing key.
template <class T>
__device__ float scale_of(const SplitAttention& a, const Task<kQueries>& task, bool is_v, int key) {
  if constexpr (!std::is_same_v<T, int8_t>) return 1;
  const Slot slot = task.slot(a, key);
  if (!slot.exists) return kNan;
  return *a.pool.scale_at(is_v, a.pool.scale_offset(slot.page, task.kv_head, slot.offset));
}

// Loads this lane's part of the keys or values `first`, `first + step` and so on. A missing one
// loads as zeros.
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

// Computes the piece of the result that starts at element `own` of the head. Its scores need all
// the pieces of K.
template <class T, bool kIsMasked>
__device__ void attend_piece(const SplitAttention& a, const Task<kQueries>& task, int own) {
  const Pool& pool = a.pool;
  const Split& split = task.split;
  const int n_queries = task.n_queries;
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int shift = team_shift(pool.head_dim), n_lanes = 1 << shift, n_teams = kThreads >> shift;
  const int team = threadIdx.x >> shift, element = (threadIdx.x & (n_lanes - 1)) * 8;
  const int n_hidden = kIsMasked ? a.kv_lens[split.token] - 1 - a.mask(split.token).position : 0;
  const SparseQuery sparse(a, split.token, task.first_head + warp, n_hidden);
  float sums[kQueries][8] = {}, top = kLowest, total = 0;
  Eight<T> heads[kLoads];
  for (int chunk = 0; chunk < split.n_keys; chunk += kChunkKeys) {
    if (chunk) __syncthreads();
    shared.offsets.locate(a, task, chunk);
    __syncthreads();
    const int n_keys = min(kChunkKeys, split.n_keys - chunk);

    // Every thread runs the same number of iterations, because the shuffles need whole warps.
    for (int at = element; at - element < pool.head_dim; at += kPiece) {
      float q[kQueries][8] = {};
      with_device_type(a.q.dtype, [&](auto type) {
        using Q = decltype(type);
#pragma unroll
        for (int r = 0; r < kQueries; ++r) {
          if (r >= n_queries || at >= pool.head_dim) break;
          const auto x = Eight<Q>::load(a.q.at<Q>(task.token_of(a, r), task.head_of(a, r)) + at);
#pragma unroll
          for (int i = 0; i < 8; ++i) q[r][i] = x[i];
        }
      });
#pragma unroll 1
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
          // The keys' shuffles are interleaved, so that each need not wait for the one before.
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
      const KeyMask mask = kIsMasked ? a.mask(task.token_of(a, warp)) : KeyMask{};
#pragma unroll 1
      for (int key = lane; key < n_keys; key += kWarpSize) {
        scores[key] *= scale_of<T>(a, task, false, chunk + key);
        if (a.score_cap) scores[key] = a.capped(scores[key]);
        int position = split.begin + chunk + key;
        if constexpr (kIsMasked) {
          if (!mask.sees(position)) scores[key] = kHidden;
          if (a.sparsity.block_size) position = mask.position_of(position);
        }
        if (!sparse.sees(a, position)) scores[key] = -kInfinity;
        top = fmaxf(top, scores[key]);
      }
      top = lane_max(top);
      const float rescale = expf(old_top - top);
      total *= rescale;
#pragma unroll 1
      for (int key = lane; key < n_keys; key += kWarpSize) {
        if (kIsMasked && scores[key] == kHidden) continue;
        total += scores[key] = expf(scores[key] - top);
        scores[key] *= scale_of<T>(a, task, true, chunk + key);
      }
      if (lane == 0) shared.rescales[warp] = rescale;
    }
    __syncthreads();

#pragma unroll
    for (int r = 0; r < kQueries; ++r) {
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[r][i] *= r < n_queries ? shared.rescales[r] : 0;
    }
#pragma unroll 1
    for (int first = team; first < n_keys; first += kLoads * n_teams) {
      load_heads(heads, pool, pool.v.data, shared.offsets.v, first, n_teams, own + element);
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        const int key = first + j * n_teams;
#pragma unroll
        for (int r = 0; r < kQueries; ++r) {
          if (r >= n_queries || key >= n_keys) continue;
          const float weight = shared.weights[r][key];
          if (kIsMasked && weight == kHidden) continue;
#pragma unroll
          for (int i = 0; i < 8; ++i) sums[r][i] += weight * heads[j][i];
        }
      }
    }
  }

  if (warp < n_queries && own == 0) {
    total = lane_sum(total);
    float* state = task.state(a, warp);
    if (lane == 0) state[pool.head_dim] = top, state[pool.head_dim + 1] = total;
  }
#pragma unroll
  for (int r = 0; r < kQueries; ++r) {
#pragma unroll
    for (int i = 0; i < 8; ++i) shared.values[r][threadIdx.x * 8 + i] = sums[r][i];
  }
  __syncthreads();

  const int width = min(kPiece, pool.head_dim - own);
#pragma unroll 1
  for (int i = lane; warp < n_queries && i < width; i += kWarpSize) {
    float sum = 0;
#pragma unroll 4
    for (int t = 0; t < n_teams; ++t) sum += shared.values[warp][t * n_lanes * 8 + i];
    task.state(a, warp)[own + i] = sum;
  }
}

template <class T, bool kIsMasked>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    attend_plainly(SplitAttention a) {
#pragma unroll 1
  for (int index = blockIdx.x; index < a.n_tasks(); index += gridDim.x) {
    const Task<kQueries> task(a, index);
#pragma unroll 1
    for (int own = 0; own < a.pool.head_dim; own += kPiece) {
      attend_piece<T, kIsMasked>(a, task, own);
    }
  }
}

}  // namespace

void add_plain_splits(Plan& plan, const SplitAttention& a) {
  const int64_t n_resident = resident_blocks(plan.device, sizeof(Shared), kBlocksPerMultiprocessor);
  const Grid grid{std::min(a.most_tasks, n_resident), sizeof(Shared)};
  const auto add = [&](auto t) {
    using T = decltype(t);
    if (a.seen) return add_launch(plan, grid, attend_plainly<T, true>, a);
    add_launch(plan, grid, attend_plainly<T, false>, a);
  };
  if (a.pool.dtype == Dtype::kInt8) return add(int8_t{});
  with_type(a.pool.dtype, add);
}

}  // namespace kvext::cuda
