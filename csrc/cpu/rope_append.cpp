// Applies rope and appends to the cache. It rotates float32 q in place, and stores v and the
// rotated k in their slots, converted to the pool's type. Element i is rotated together with
// element i + n_pairs, and the elements from 2 * n_pairs on are not rotated.
//   slots  [n_tokens]; a slot outside the pool is skipped, but its q is still rotated
// A value beyond float16's range is clamped, and reported in `overflowed`.
// Bound by memory.
#include "cpu/simd/simd.h"

namespace kvext::cpu {
namespace {

void rotate(float* head, const float* rotation, int n_pairs) {
  for (int i = 0; i < n_pairs; i += kLanes) {
    const int n = n_pairs - i;
    const Vec cos = load(rotation + i, n), sin = load(rotation + n_pairs + i, n);
    const Vec a = load(head + i, n), b = load(head + n_pairs + i, n);
    store(head + i, a * cos - b * sin, n);
    store(head + n_pairs + i, b * cos + a * sin, n);
  }
}

// Stores one head of K or V. As int8, it is scaled so that its largest element is 127. A head that
// is not finite gets a scale of NaN, so that the fault still shows in the result.
template <class T>
void store_head(const Pool& pool, bool is_v, int slot, int head, const float* from) {
  T* to = pool.at_slot<T>(is_v, slot, head);
  const int n = pool.head_dim;
  if constexpr (std::is_same_v<T, int8_t>) {
    Vec tops{}, zeros{};
    for (int i = 0; i < n; i += kLanes) {
      const Vec x = load(from + i, n - i);
      tops = max(tops, max(x, -x)), zeros += x * 0.0f;
    }
    const float scale = std::max(largest(tops) / 127, std::numeric_limits<float>::min());
    for (int i = 0; i < n; i += kLanes) store(to + i, load(from + i, n - i) / scale, n - i);
    *pool.scale_of_slot(is_v, slot, head) = scale + sum(zeros);
  } else {
    convert(to, from, n);
  }
}

// Returns, for each lane, the greatest of `tops` and of the magnitudes of a head's elements.
Vec with_magnitudes(Vec tops, const float* head, int n) {
  for (int i = 0; i < n; i += kLanes) {
    const Vec x = load(head + i, n - i);
    tops = max(tops, max(x, -x));
  }
  return tops;
}

template <class T>
void rope_append(const RopeAppend& r, int64_t token) {
  const Pool& pool = r.append.pool;
  const float* rotation = r.rotation + token * 2 * r.n_pairs;
  for (int head = 0; head < r.n_heads; ++head) {
    rotate(r.q.at<float>(token, head), rotation, r.n_pairs);
  }
  const int slot = r.append.slots[token];
  if (!pool.has_slot(slot)) return;
  Vec tops{};
  for (int head = 0; head < pool.n_kv_heads; ++head) {
    const float* v = r.append.v.at<float>(token, head);
    float k[kMaxHeadDim];
    convert(k, r.append.k.at<float>(token, head), pool.head_dim);
    rotate(k, rotation, r.n_pairs);
    store_head<T>(pool, false, slot, head, k);
    store_head<T>(pool, true, slot, head, v);
    if constexpr (std::is_same_v<T, Half>) {
      tops = with_magnitudes(with_magnitudes(tops, k, pool.head_dim), v, pool.head_dim);
    }
  }
  // Several threads may set the flag at once.
  if (r.overflowed && largest(tops) > kLargestHalf) {
    __atomic_store_n(r.overflowed, 1, __ATOMIC_RELAXED);
  }
}

}  // namespace

template <>
void add_vector_stages<kInstructionSet>(Program& program, const RopeAppend& r) {
  const Pool& pool = r.append.pool;
  const int64_t token_bytes = (r.n_heads + 2 * pool.n_kv_heads) * sizeof(float) * pool.head_dim;
  program.add_items(r.append.n_tokens, token_bytes, [r](int64_t token) {
    with_page_type(r.append.pool.dtype, [&](auto t) { rope_append<decltype(t)>(r, token); });
  });
}

}  // namespace kvext::cpu
