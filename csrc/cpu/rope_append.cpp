// The decoder's append: rotates float32 q in place, and stores rotated k, and v, in their slots in
// the pool's type. Element i turns with i + n_pairs; those past 2 * n_pairs do not turn.
//   slots  [n_tokens]; a slot outside the pool is skipped, but q still turns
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

template <class T>
void rope_append(const RopeAppend& r, int64_t token) {
  const Pool& pool = r.append.pool;
  const float* rotation = r.rotation + token * 2 * r.n_pairs;
  for (int head = 0; head < r.n_heads; ++head) {
    rotate(r.q.at<float>(token, head), rotation, r.n_pairs);
  }
  const int slot = r.append.slots[token];
  if (!pool.has_slot(slot)) return;
  for (int head = 0; head < pool.n_kv_heads; ++head) {
    float k[kMaxHeadDim];
    convert(k, r.append.k.at<float>(token, head), pool.head_dim);
    rotate(k, rotation, r.n_pairs);
    convert(pool.at_slot<T>(0, slot, head), k, pool.head_dim);
    convert(pool.at_slot<T>(1, slot, head), r.append.v.at<float>(token, head), pool.head_dim);
  }
}

}  // namespace

template <>
void add_vector_stages<kInstructionSet>(Program& program, const RopeAppend& r) {
  const Pool& pool = r.append.pool;
  const int64_t token_bytes = (r.n_heads + 2 * pool.n_kv_heads) * sizeof(float) * pool.head_dim;
  program.add_items(r.append.n_tokens, token_bytes, [r](int64_t token) {
    with_type(r.append.pool.dtype, [&](auto t) { rope_append<decltype(t)>(r, token); });
  });
}

}  // namespace kvext::cpu
