// Applies rope and appends to the cache. It rotates q in place, and stores v and the rotated k in
// their slots, converted to the pool's type. Element i is rotated together with element i +
// n_pairs, and the elements from 2 * n_pairs on are not rotated. With fused norms, each head of q
// and k is first normalised in place.
//   slots  [n_tokens]; a slot outside the pool is skipped, but its q is still rotated
// A value beyond float16's range is clamped, and reported in `overflowed`. So is such an element of
// q, because attention on a GPU may round the queries to the keys' type.
// Bound by memory: a warp takes one head, and each lane up to four or eight pairs of its elements.
#include "cuda/norm.cuh"

namespace kvext::cuda {
namespace {

constexpr int kNarrowHead = 256;  // a wider one has a kernel of its own, with more registers
constexpr float kSmallestScale = std::numeric_limits<float>::min();

// `at` is each element's index in the head, or negative.
template <int kPerLane>
__device__ void normalise(const Norm& norm, const int (&at)[kPerLane], float (&x)[kPerLane]) {
  float sum = 0, squares = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) sum += x[i];
  const float mean = norm.centered ? lane_sum(sum) / norm.width : 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) squares += at[i] < 0 ? 0 : (x[i] - mean) * (x[i] - mean);
  const Moments moments = Moments::of(norm, mean, lane_sum(squares));
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (at[i] >= 0)
      x[i] = moments.normed(x[i], norm.weight[at[i]], norm.bias ? norm.bias[at[i]] : 0);
  }
}

// Stores one head of K or V. As int8, it is scaled so that its largest element is 127. A head that
// is not finite gets a scale of NaN, so that the fault still shows in the result. The whole warp
// calls this.
template <class T, int kPerLane>
__device__ void store_head(const Pool& pool, bool is_v, int slot, int head,
                           const int (&at)[kPerLane], const float (&x)[kPerLane]) {
  T* to = pool.at_slot<T>(is_v, slot, head);
  if constexpr (std::is_same_v<T, int8_t>) {
    float top = 0, zero = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (at[i] >= 0) top = fmaxf(top, fabsf(x[i])), zero += x[i] * 0.0f;
    }
    const float scale = fmaxf(lane_max(top) * (1.0f / 127), kSmallestScale) + lane_sum(zero);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (at[i] >= 0) to[at[i]] = scale == scale ? int8_t(rintf(x[i] / scale)) : 0;
    }
    if (threadIdx.x % kWarpSize == 0) *pool.scale_of_slot(is_v, slot, head) = scale;
  } else {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (at[i] >= 0) to[at[i]] = narrow<T>(x[i]);
    }
  }
}

template <class Q, class T, int kPerLane>
__device__ void rotate_and_store(const FusedRopeAppend& r) {
  const Append& a = r.append;
  const int n_heads = r.n_heads + a.pool.n_kv_heads, lane = threadIdx.x % kWarpSize;
  const int64_t warp = thread_index() / kWarpSize, token = warp / n_heads;
  if (token >= a.n_tokens) return;
  const int head = warp % n_heads, kv_head = head - r.n_heads, slot = a.slots[token];
  const bool is_q = kv_head < 0;
  Q* from = is_q ? r.q.at<Q>(token, head) : a.k.at<Q>(token, kv_head);

  int at[kPerLane];
  float x[kPerLane] = {}, cos_sin[kPerLane] = {}, values[kPerLane] = {};
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int pair = i / 2 * kWarpSize + lane;
    at[i] = pair < r.n_pairs             ? pair + i % 2 * r.n_pairs
            : 2 * pair < a.pool.head_dim ? 2 * pair + i % 2
                                         : -1;
    if (at[i] >= 0) x[i] = widen(from[at[i]]);
    if (at[i] >= 0 && !is_q) values[i] = widen(a.v.at<Q>(token, kv_head)[at[i]]);
    if (pair < r.n_pairs) cos_sin[i] = r.rotation[token * 2 * r.n_pairs + at[i]];
  }
  if (r.q_norm.weight) {
    normalise(is_q ? Norm(r.q_norm) : Norm(r.k_norm), at, x);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (at[i] >= 0 && !is_q) from[at[i]] = narrow<Q>(x[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kPerLane; i += 2) {
    if (i / 2 * kWarpSize + lane >= r.n_pairs) continue;
    const float cos = cos_sin[i], sin = cos_sin[i + 1], rotated = x[i] * cos - x[i + 1] * sin;
    x[i + 1] = x[i + 1] * cos + x[i] * sin, x[i] = rotated;
  }

  if constexpr (std::is_same_v<T, __half>) {
    float top = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) top = fmaxf(top, fmaxf(fabsf(x[i]), fabsf(values[i])));
    const bool is_used = is_q || a.pool.has_slot(slot);
    if (top > kLargestHalf && is_used && r.overflowed) *r.overflowed = 1;
  }

  if (is_q) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (at[i] >= 0) from[at[i]] = narrow<Q>(x[i]);
    }
  } else if (a.pool.has_slot(slot)) {
    store_head<T>(a.pool, false, slot, kv_head, at, x);
    store_head<T>(a.pool, true, slot, kv_head, at, values);
  }
}

template <class Q, class T>
__global__ void rope_append(FusedRopeAppend r) {
  rotate_and_store<Q, T, kNarrowHead / kWarpSize>(r);
}

template <class Q, class T>
__global__ void rope_append_wide(FusedRopeAppend r) {
  rotate_and_store<Q, T, kMaxHeadDim / kWarpSize>(r);
}

}  // namespace

void add_launches(Plan& plan, const FusedRopeAppend& r) {
  const Pool& pool = r.append.pool;
  const int64_t n_heads = int64_t{r.append.n_tokens} * (r.n_heads + pool.n_kv_heads);
  with_types(r.q.dtype, pool.dtype, [&](auto q, auto t) {
    using Q = decltype(q);
    using T = decltype(t);
    add_launch(plan, {ceil_div(n_heads, kWarps)},
               pool.head_dim > kNarrowHead ? rope_append_wide<Q, T> : rope_append<Q, T>, r);
  });
}

}  // namespace kvext::cuda
