// Splits of attention on tensor cores, for float16, bfloat16 and int8 K/V at head sizes 64, 96, 128
// and 256. Bound by memory.
//
// A block is one warp, and takes a whole task, so warps never wait for each other. The task's
// queries are the 16 rows of each tensor-core product, so K and V are read once whatever the size
// of the query group. Tiles of 16 keys pass through a ring buffer in shared memory. The copies of
// the first tiles start before q is read.
//
// In a 16 x 8 result, lane l holds columns 2 (l % 4) and the next, of rows l / 4 and l / 4 + 8.
#include "cuda/attention.cuh"

namespace kvext::cuda {
namespace {

constexpr int kTile = kTensorCoreQueries;  // also the keys, and the elements, in one product
constexpr int kStages = 3;
constexpr int kCopyBytes = 16;

KVEXT_BOTH constexpr int blocks_per_multiprocessor(int head_dim) {
  return head_dim >= 128 ? 8 : 12;
}

// One warp's work on one task. T is the type of the pages.
template <class T, int kDim>
class Warp {
 public:
  static constexpr bool kIsInt8 = std::is_same_v<T, int8_t>;
  using Element = std::conditional_t<kIsInt8, __half, T>;  // of the products
  static constexpr int kHeadBytes = kDim * sizeof(T);

  // The padding puts the eight rows that a matrix load reads into different banks.
  struct alignas(16) Stage {
    char k[kTile][kHeadBytes + kCopyBytes], v[kTile][kHeadBytes + kCopyBytes];
    float k_scales[kTile], v_scales[kTile];  // only for int8
  };
  using Queries = Element[kTile][kDim + 8];

  struct Shared {
    Stage stages[kStages];
    // A float32 q is split into a 16-bit value and a 16-bit remainder. Other types use only q[0].
    Queries q[2];
  };

  __device__ Warp(const SplitAttention& a, int task) : a_(a), task_(a, task) {}

  __device__ void attend() {
    Shared& shared = shared_memory<Shared>();
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(shared.stages[stage], stage * kTile);
    stage_queries(shared.q);
    const SparseQuery sparse[2] = {{a_, task_.split.token, task_.first_head + lane() / 4},
                                   {a_, task_.split.token, task_.first_head + lane() / 4 + 8}};
    int oldest = 0, refilled = kStages - 1;
#pragma unroll 1
    for (int first = 0; first < task_.split.n_keys; first += kTile) {
      wait_for_copies<kStages - 2>();
      __syncwarp();
      fetch(shared.stages[refilled], first + (kStages - 1) * kTile);
      float scores[2][4];
      score(shared.stages[oldest], shared.q, first, sparse, scores);
      add_values(shared.stages[oldest], scores);
      refilled = oldest;
      oldest = oldest == kStages - 1 ? 0 : oldest + 1;
    }
    store_states();
  }

 private:
  __device__ static int lane() { return threadIdx.x; }
  __device__ bool has_remainders() const { return a_.q.dtype == Dtype::kFloat32; }

  // Starts to copy the tile of keys from `first` on. Missing keys are filled with zeros, because
  // their slots may hold NaN, which even a weight of zero would not cancel.
  __device__ void fetch(Stage& stage, int first) {
    constexpr int kLanesPerKey = kHeadBytes % 128 == 0 ? 8 : 4;
    constexpr int kRunBytes = kLanesPerKey * kCopyBytes;
    const Pool& pool = a_.pool;
    const int at = lane() % kLanesPerKey * kCopyBytes;
    if (first < task_.split.n_keys) {
#pragma unroll
      for (int pass = 0; pass < kTile * kLanesPerKey / kWarpSize; ++pass) {
        const int key = (pass * kWarpSize + lane()) / kLanesPerKey;
        const Slot slot = task_.slot(a_, first + key);
        has_bad_page_ |= !pool.has_page(slot.page);
        const char* k = pool.k.at<char>(slot.page, task_.kv_head, slot.offset) + at;
        const char* v = pool.v.at<char>(slot.page, task_.kv_head, slot.offset) + at;
#pragma unroll
        for (int run = 0; run < kHeadBytes; run += kRunBytes) {
          if (run + kRunBytes > kHeadBytes && run + at >= kHeadBytes) continue;
          copy_async(stage.k[key] + run + at, k + run, slot.exists);
          copy_async(stage.v[key] + run + at, v + run, slot.exists);
        }
        if (kIsInt8 && at <= kCopyBytes) {
          const int64_t offset = pool.scale_offset(slot.page, task_.kv_head, slot.offset);
          const bool is_v = at != 0;
          copy_async<4>(is_v ? &stage.v_scales[key] : &stage.k_scales[key],
                        pool.scale_at(is_v, offset), slot.exists);
        }
      }
    }
    commit_copies();
  }

  // Rounds two values to a 16-bit pair. Returns that pair, and the pair of their remainders.
  __device__ static uint2 pair_and_remainder(float x, float y) {
    const unsigned pair = round_to_pair<Element>(x, y);
    Element rounded[2];
    memcpy(static_cast<void*>(rounded), &pair, sizeof pair);
    return {pair, round_to_pair<Element>(x - widen(rounded[0]), y - widen(rounded[1]))};
  }

  // Scales a query into float16's range, stores it in shared memory, and returns the scale. The
  // four lanes that will hold the query's scores do this together.
  template <class Q>
  __device__ float stage_query(Queries (&to)[2], int query) const {
    constexpr int kEights = kDim / 32;
    Eight<Q> q[kEights] = {};
    if (query < task_.n_queries) {
      const Q* from = a_.q.at<Q>(task_.token_of(a_, query), task_.head_of(a_, query));
#pragma unroll
      for (int i = 0; i < kEights; ++i) q[i] = Eight<Q>::load(from + i * 32 + lane() % 4 * 8);
    }
    // Queries of the products' own type are in range already.
    float unit = 1, inverse = 1;
    if constexpr (!std::is_same_v<Q, Element>) {
      float largest = 0;
#pragma unroll
      for (int i = 0; i < kEights * 8; ++i) largest = fmaxf(largest, fabsf(q[i / 8][i % 8]));
      const HalfRange range(lane_max(largest, 4));
      unit = range.unit;
      inverse = range.inverse;
    }
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      uint2 pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        pairs[j] = pair_and_remainder(q[i][2 * j] * inverse, q[i][2 * j + 1] * inverse);
      }
      const int first = i * 32 + lane() % 4 * 8;
      store_eight(to[0][query], first, {pairs[0].x, pairs[1].x, pairs[2].x, pairs[3].x});
      if constexpr (std::is_same_v<Q, float>) {
        store_eight(to[1][query], first, {pairs[0].y, pairs[1].y, pairs[2].y, pairs[3].y});
      }
    }
    return unit;
  }

  // With int8 pages, a lane gets four neighbouring codes of a key, whereas the product expects two
  // pairs that lie eight apart. To match, each 16 elements of q are stored with their even pairs
  // first.
  __device__ static void store_eight(Element* row, int first, uint4 pairs) {
    if constexpr (kIsInt8) {
      uint2* sixteen = reinterpret_cast<uint2*>(row + first / kTile * kTile);
      sixteen[first / 8 % 2] = {pairs.x, pairs.z};
      sixteen[first / 8 % 2 + 2] = {pairs.y, pairs.w};
    } else {
      *reinterpret_cast<uint4*>(row + first) = pairs;
    }
  }

  __device__ void stage_queries(Queries (&to)[2]) {
#pragma unroll 1
    for (int query = lane() / 4; query < kTile; query += 8) {
      float unit;
      if (std::is_same_v<Element, __half> && has_remainders()) {
        unit = stage_query<float>(to, query);
      } else if (kIsInt8 && a_.q.dtype == Dtype::kBFloat16) {
        unit = stage_query<__nv_bfloat16>(to, query);
      } else {
        unit = stage_query<Element>(to, query);
      }
      q_units_[0] = q_units_[1];  // Shifting fills both entries without a variable index.
      q_units_[1] = unit;
    }
  }

  // Returns the two int8 codes that kBytes selects, as a pair of float16. Placing a code, with its
  // sign bit flipped, in the mantissa of 1024 gives exactly 1152 + code. One subtraction then
  // leaves the code's value.
  template <unsigned kBytes>
  __device__ static unsigned pair_of_codes(unsigned codes) {
    return subtract_pairs<__half>(__byte_perm(codes ^ 0x80808080, 0x64, kBytes), 0x64806480);
  }

  // Returns the key, within the tile, of one of the four scores that this lane has of each query.
  __device__ static int key_of(int index) { return index / 2 * 8 + lane() % 4 * 2 + index % 2; }

  // `scores` is [this lane's two queries][its four keys].
  __device__ void score(const Stage& stage, const Queries (&q)[2], int first,
                        const SparseQuery (&sparse)[2], float (&scores)[2][4]) const {
    float dots[2][4] = {};  // of keys 0 to 7, and 8 to 15
#pragma unroll 1
    for (int part = has_remainders(); part >= 0; --part) {  // The small terms go first.
      const auto multiply = [&](int step, const unsigned (&k)[4]) {
        unsigned rows[4];
        load_matrices<false>(rows, &q[part][lane() % 16][step * kTile + lane() / 16 * 8]);
        multiply_add<Element>(dots[0], rows, k[0], k[1]);
        multiply_add<Element>(dots[1], rows, k[2], k[3]);
      };
      const char* keys = stage.k[lane() / 16 * 8 + lane() % 8] + lane() / 8 % 2 * kCopyBytes;
#pragma unroll
      for (int run = 0; run < kHeadBytes / 32; ++run) {
        unsigned k[4];
        load_matrices<false>(k, keys + run * 32);
        if constexpr (kIsInt8) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            multiply(2 * run + i,
                     {pair_of_codes<0x4140>(k[i]), pair_of_codes<0x4342>(k[i]),
                      pair_of_codes<0x4140>(k[2 + i]), pair_of_codes<0x4342>(k[2 + i])});
          }
        } else {
          multiply(run, k);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4, key = key_of(i % 4);
      float x = dots[i % 4 / 2][half * 2 + i % 2] * q_units_[half];
      if constexpr (kIsInt8) x *= stage.k_scales[key];
      scores[half][i % 4] = first + key < task_.split.n_keys ? x * a_.scale : -kInfinity;
    }
    if (a_.score_cap) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& x = scores[i / 4][i % 4];
        if (x != -kInfinity) x = a_.capped(x);
      }
    }
    if (!a_.sparsity.block_size) return;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int position = task_.split.begin + first + key_of(i % 4);
      if (!sparse[i / 4].sees(a_, position)) scores[i / 4][i % 4] = -kInfinity;
    }
  }

  __device__ void add_values(const Stage& stage, const float (&scores)[2][4]) {
    // An int8 value's scale is multiplied into its softmax weight. To keep that in float16's range,
    // the sums are in units of the largest scale so far.
    float v_scales[4] = {1, 1, 1, 1}, change_of_unit = 1;
    if constexpr (kIsInt8) {
#pragma unroll
      for (int i = 0; i < 4; ++i) v_scales[i] = stage.v_scales[key_of(i)];
      const float own = fmaxf(fmaxf(v_scales[0], v_scales[1]), fmaxf(v_scales[2], v_scales[3]));
      const float old_unit = HalfRange(largest_v_scale_).unit;
      largest_v_scale_ = fmaxf(largest_v_scale_, lane_max(own, 4));
      const float inverse = HalfRange(largest_v_scale_).inverse;
      change_of_unit = old_unit * inverse;
#pragma unroll
      for (int i = 0; i < 4; ++i) v_scales[i] *= inverse;
    }

    // Each softmax weight is split into a 16-bit value and a 16-bit remainder. The second product
    // is free while memory is the limit, and it keeps the result as accurate as the plain kernel's.
    unsigned weights[4], remainders[4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float (&own)[4] = scores[half];
      const float best = fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3]));
      const float top = fmaxf(tops_[half], lane_max(best, 4)), rescale = expf(tops_[half] - top);
      tops_[half] = top;
      totals_[half] *= rescale;
#pragma unroll
      for (int n = 0; n < kDim / 4; ++n)
        values_[n / 2][half * 2 + n % 2] *= rescale * change_of_unit;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float x = expf(own[2 * i] - top), y = expf(own[2 * i + 1] - top);
        const uint2 both = pair_and_remainder(x * v_scales[2 * i], y * v_scales[2 * i + 1]);
        totals_[half] += x + y;
        weights[2 * i + half] = both.x;
        remainders[2 * i + half] = both.y;
      }
    }

    const auto add = [&](int n, unsigned early_keys, unsigned late_keys) {
      multiply_add<Element>(values_[n], weights, early_keys, late_keys);
      multiply_add<Element>(values_[n], remainders, early_keys, late_keys);
    };
#pragma unroll
    for (int run = 0; run < kHeadBytes / 32; ++run) {
      unsigned v[4];
      load_matrices<true>(v, stage.v[lane() % 16] + run * 32 + lane() / 16 * kCopyBytes);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const unsigned early = v[2 * i], late = v[2 * i + 1];
        if constexpr (kIsInt8) {
          // The load has transposed pairs of codes. So of 16 elements, one product takes the even
          // ones and the next the odd ones.
          add(4 * run + 2 * i, pair_of_codes<0x4240>(early), pair_of_codes<0x4240>(late));
          add(4 * run + 2 * i + 1, pair_of_codes<0x4341>(early), pair_of_codes<0x4341>(late));
        } else {
          add(2 * run + i, early, late);
        }
      }
    }
  }

  __device__ void store_states() const {
    const float unit = kIsInt8 ? HalfRange(largest_v_scale_).unit : 1;
    const float nan_if_bad_page = lane_sum(has_bad_page_ ? kNan : 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = lane() / 4 + half * 8, column = lane() % 4 * 2;
      const float total = lane_sum(totals_[half], 4) + nan_if_bad_page;
      if (query >= task_.n_queries) continue;
      float2* state = reinterpret_cast<float2*>(task_.state(a_, query));
      if (column == 0) state[kDim / 2] = {tops_[half], total};
#pragma unroll
      for (int n = 0; n < kDim / 8; ++n) {
        if constexpr (kIsInt8) {
          const int even = n / 2 * 2, place = half * 2 + n % 2;
          state[even * 4 + column + n % 2] = {values_[even][place] * unit,
                                              values_[even + 1][place] * unit};
        } else {
          state[n * 4 + column / 2] = {values_[n][half * 2], values_[n][half * 2 + 1]};
        }
      }
    }
  }

  const SplitAttention& a_;
  const Task<kTile> task_;
  float values_[kDim / 8][4] = {}, tops_[2] = {kLowest, kLowest}, totals_[2] = {};
  float q_units_[2] = {}, largest_v_scale_ = 0;
  bool has_bad_page_ = false;
};

template <class T, int kDim>
__global__ void __launch_bounds__(kWarpSize, blocks_per_multiprocessor(kDim))
    attend_on_tensor_cores(SplitAttention a) {
#pragma unroll 1
  for (int task = blockIdx.x; task < a.n_tasks(); task += gridDim.x) {
    Warp<T, kDim>(a, task).attend();
    __syncwarp();  // The next task overwrites shared memory.
  }
}

template <class T, int kDim>
void add_if_it_fits(Plan& plan, const SplitAttention& a) {
  if (a.pool.head_dim != kDim) return;
  using W = Warp<T, kDim>;
  const int n_unused = a.q.dtype == Dtype::kFloat32 ? 0 : sizeof(typename W::Queries);
  const int shared_bytes = sizeof(typename W::Shared) - n_unused;
  const int64_t n_resident =
      resident_blocks(plan.device, shared_bytes, blocks_per_multiprocessor(kDim));
  add_launch(plan, {std::min(a.most_tasks, n_resident), shared_bytes, kWarpSize},
             attend_on_tensor_cores<T, kDim>, a);
}

template <class T>
void add_any_size(Plan& plan, const SplitAttention& a) {
  add_if_it_fits<T, 64>(plan, a);
  add_if_it_fits<T, 96>(plan, a);
  add_if_it_fits<T, 128>(plan, a);
  add_if_it_fits<T, 256>(plan, a);
}

bool is_aligned(const Pages& pages) {
  const int64_t strides = pages.page_stride | pages.head_stride | pages.offset_stride;
  return (reinterpret_cast<std::intptr_t>(pages.data) | strides) % kCopyBytes == 0;
}

}  // namespace

bool fits_tensor_cores(const Attention& a) {
  const Pool& pool = a.pool;
  const int dim = pool.head_dim;
  if (dim != 64 && dim != 96 && dim != 128 && dim != 256) return false;
  if (pool.dtype == Dtype::kInt8) return is_aligned(pool.k) && is_aligned(pool.v);
  // Two bfloat16 parts would hold only 16 bits of a float32 query.
  return pool.dtype == Dtype::kFloat16 ||
         (pool.dtype == Dtype::kBFloat16 && a.q.dtype == pool.dtype);
}

void add_tensor_core_splits(Plan& plan, const SplitAttention& a) {
  if (a.pool.dtype == Dtype::kInt8) return add_any_size<int8_t>(plan, a);
  if (a.pool.dtype == Dtype::kFloat16) return add_any_size<__half>(plan, a);
  add_any_size<__nv_bfloat16>(plan, a);
}

}  // namespace kvext::cuda
