// One split of attention on tensor cores, for float16 and bfloat16 at head sizes 64, 96 and 128.
// A KV head's query group is the 16 rows of one tile, so K and V are read once whatever the group.
// Each warp streams its own tiles of 16 keys through two stages of shared memory, and the warps
// meet only at the end. Bound by memory.
//
// In a 16 x 8 result, lane l holds columns 2 (l % 4) and the next, of rows l / 4 and l / 4 + 8.
#include "cuda/attention.cuh"

namespace kvext::cuda {
namespace {

constexpr int kTile = 16;  // queries, keys, and elements of the head in one product
constexpr int kStages = 2;
constexpr int kBlocksPerSm = 3;  // as many as an H100's shared memory holds at head size 128

template <class T, int kDim>
struct Shared {
  // The padding puts the eight rows that a matrix load reads into different banks.
  using Rows = T[kTile][kDim + 8];

  union alignas(16) Warp {
    struct {
      Rows k, v;
    } stages[kStages];
    struct {
      float values[kTile][kDim + 8], tops[kTile], totals[kTile];
    } result;
  } warps[kWarps];
  KeyOffsets offsets;
};

// Missing keys are filled with zeros: their slots may hold NaN, which no weight would cancel.
template <class T, int kDim>
__device__ void fetch(T (&to)[kTile][kDim + 8], const char* pages, const int64_t* offsets) {
  constexpr int kPieces = kDim / 8;
#pragma unroll
  for (int turn = 0; turn < kTile * kPieces / kWarpSize; ++turn) {
    const int index = turn * kWarpSize + threadIdx.x % kWarpSize;
    const int key = index / kPieces, piece = index % kPieces;
    const bool exists = offsets[key] >= 0;
    copy_async(&to[key][piece * 8], exists ? pages + offsets[key] + piece * 16 : pages, exists);
  }
}

template <class T>
__device__ unsigned pack(T low, T high) {
  const T pair[2] = {low, high};
  unsigned bits;
  memcpy(&bits, pair, sizeof bits);
  return bits;
}

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    attend_on_tensor_cores(Attention a, States states) {
  const Split<kTile> split(a, states, blockIdx.x);
  if (split.n_keys <= 0) return;
  auto& shared = shared_memory<Shared<T, kDim>>();

  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int row = lane / 4, column = lane % 4 * 2;
  unsigned q[kDim / kTile][4];
#pragma unroll
  for (int step = 0; step < kDim / kTile; ++step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int query = row + i % 2 * 8, pair = (step * kTile + i / 2 * 8 + column) / 2;
      q[step][i] = query < split.n_queries
                       ? a.q.at<unsigned>(split.token_of(query), split.head_of(query))[pair]
                       : 0;
    }
  }

  auto& mine = shared.warps[warp];
  float values[kDim / 8][4] = {}, tops[2] = {kLowest, kLowest}, totals[2] = {};
  for (int chunk = 0; chunk < split.n_keys; chunk += kChunkKeys) {
    if (chunk) __syncthreads();
    shared.offsets.locate(a.pool, split, chunk);
    __syncthreads();
    const int n_keys = min(kChunkKeys, split.n_keys - chunk);
    const auto start_fetch = [&](int first_key, int stage) {
      if (first_key < n_keys) {
        fetch<T, kDim>(mine.stages[stage].k, a.pool.k.data, shared.offsets.k + first_key);
        fetch<T, kDim>(mine.stages[stage].v, a.pool.v.data, shared.offsets.v + first_key);
      }
      commit_copies();
    };
    start_fetch(warp * kTile, 0);
    for (int first = warp * kTile, stage = 0; first < n_keys; first += kWarps * kTile, stage ^= 1) {
      start_fetch(first + kWarps * kTile, stage ^ 1);
      wait_for_copies<1>();
      __syncwarp();

      float scores[2][4] = {};  // keys 0 to 7, and 8 to 15
#pragma unroll
      for (int step = 0; step < kDim / kTile; ++step) {
        unsigned k[4];
        load_matrices<false>(
            k, &mine.stages[stage].k[lane / 16 * 8 + lane % 8][step * kTile + lane / 8 % 2 * 8]);
        multiply_add<T>(scores[0], q[step], k[0], k[1]);
        multiply_add<T>(scores[1], q[step], k[2], k[3]);
      }

      // A weight goes in as a 16-bit value and the 16-bit rest of it. The second product is free
      // while memory is the limit, and it keeps the result as accurate as the plain kernel's.
      unsigned weights[4], rests[4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float own[4], top = tops[half];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int key = first + i / 2 * 8 + column + i % 2,
                    head = split.first_head + row + half * 8;
          own[i] = shared.offsets.k[key] >= 0 ? scores[i / 2][half * 2 + i % 2] * a.scale : kNan;
          if (key >= n_keys ||
              !a.sparsity.sees(head, split.span.end - 1, split.begin + chunk + key)) {
            own[i] = -kInfinity;
          }
          top = fmaxf(top, own[i]);
        }
        top = lane_max(top, 4);
        const float fade = expf(tops[half] - top);
        tops[half] = top, totals[half] *= fade;
#pragma unroll
        for (int n = 0; n < kDim / 8; ++n)
          values[n][half * 2] *= fade, values[n][half * 2 + 1] *= fade;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float x = expf(own[2 * i] - top), y = expf(own[2 * i + 1] - top);
          const T short_x = narrow<T>(x), short_y = narrow<T>(y);
          totals[half] += x + y;
          weights[2 * i + half] = pack(short_x, short_y);
          rests[2 * i + half] = pack(narrow<T>(x - widen(short_x)), narrow<T>(y - widen(short_y)));
        }
      }

#pragma unroll
      for (int n = 0; n < kDim / 8; n += 2) {
        unsigned v[4];
        load_matrices<true>(v, &mine.stages[stage].v[lane % 16][(n + lane / 16) * 8]);
        multiply_add<T>(values[n], weights, v[0], v[1]);
        multiply_add<T>(values[n + 1], weights, v[2], v[3]);
        multiply_add<T>(values[n], rests, v[0], v[1]);
        multiply_add<T>(values[n + 1], rests, v[2], v[3]);
      }
      __syncwarp();  // before this stage is overwritten
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = row + half * 8;
    const float total = lane_sum(totals[half], 4);
    if (query >= split.n_queries) continue;
    if (column == 0) mine.result.tops[query] = tops[half], mine.result.totals[query] = total;
#pragma unroll
    for (int n = 0; n < kDim / 8; ++n) {
      mine.result.values[query][n * 8 + column] = values[n][half * 2];
      mine.result.values[query][n * 8 + column + 1] = values[n][half * 2 + 1];
    }
  }
  __syncthreads();

  for (int query = warp; query < split.n_queries; query += kWarps) {
    float top = kLowest, total = 0, sums[kDim / kWarpSize] = {};
    for (const auto& other : shared.warps) top = fmaxf(top, other.result.tops[query]);
    for (const auto& other : shared.warps) {
      const float fade = expf(other.result.tops[query] - top);
      total += fade * other.result.totals[query];
#pragma unroll
      for (int i = 0; i < kDim / kWarpSize; ++i) {
        sums[i] += fade * other.result.values[query][i * kWarpSize + lane];
      }
    }
    float* state = split.state(a, states, query);
#pragma unroll
    for (int i = 0; i < kDim / kWarpSize; ++i) state[i * kWarpSize + lane] = sums[i];
    if (lane == 0) state[kDim] = top, state[kDim + 1] = total;
  }
}

template <class T, int kDim>
bool add_if_it_fits(Plan& plan, const Attention& a, const States& states) {
  if (a.pool.head_dim != kDim) return false;
  add_launch(plan, {Split<kTile>::count(a, states), sizeof(Shared<T, kDim>)},
             attend_on_tensor_cores<T, kDim>, a, states);
  return true;
}

template <class T>
bool add_any_size(Plan& plan, const Attention& a, const States& states) {
  return add_if_it_fits<T, 64>(plan, a, states) || add_if_it_fits<T, 96>(plan, a, states) ||
         add_if_it_fits<T, 128>(plan, a, states);
}

}  // namespace

bool add_tensor_core_splits(Plan& plan, const Attention& a, const States& states) {
  if (a.q.dtype != a.pool.dtype) return false;
  if (a.q.dtype == Dtype::kFloat16) return add_any_size<__half>(plan, a, states);
  return a.q.dtype == Dtype::kBFloat16 && add_any_size<__nv_bfloat16>(plan, a, states);
}

}  // namespace kvext::cuda
