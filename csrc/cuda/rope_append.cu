// The decoder's append: rotates q in place, and stores rotated k, and v, in their slots in the
// pool's type. Element i turns with i + n_pairs; those past 2 * n_pairs do not turn.
//   slots  [n_tokens]; a slot outside the pool is skipped, but q still turns
// Bound by memory: a thread takes two elements of one head.
#include "cuda/device.cuh"

namespace kvext::cuda {
namespace {

template <class Q, class T>
__global__ void rope_append(RopeAppend r) {
  const Append& a = r.append;
  const int per_head = a.pool.head_dim / 2, n_heads = r.n_heads + a.pool.n_kv_heads;
  const int64_t index = thread_index(), token = index / per_head / n_heads;
  if (token >= a.n_tokens) return;
  const int pair = index % per_head, head = index / per_head % n_heads;
  const bool turns = pair < r.n_pairs;
  const int i = turns ? pair : 2 * pair, j = turns ? pair + r.n_pairs : i + 1;

  const int kv_head = head - r.n_heads;
  Q* from = kv_head < 0 ? r.q.at<Q>(token, head) : a.k.at<Q>(token, kv_head);
  float x = widen(from[i]), y = widen(from[j]);
  if (turns) {
    const float* rotation = r.rotation + token * 2 * r.n_pairs;
    const float cos = rotation[i], sin = rotation[j], turned = x * cos - y * sin;
    y = y * cos + x * sin, x = turned;
  }
  if (kv_head < 0) {
    from[i] = narrow<Q>(x), from[j] = narrow<Q>(y);
  } else if (const int slot = a.slots[token]; a.pool.has_slot(slot)) {
    T *k = a.pool.at_slot<T>(0, slot, kv_head), *v = a.pool.at_slot<T>(1, slot, kv_head);
    const Q* value = a.v.at<Q>(token, kv_head);
    k[i] = narrow<T>(x), k[j] = narrow<T>(y);
    v[i] = narrow<T>(widen(value[i])), v[j] = narrow<T>(widen(value[j]));
  }
}

}  // namespace

void launch(const Stream& stream, const RopeAppend& r) {
  const Pool& pool = r.append.pool;
  const int64_t n_heads = int64_t{r.append.n_tokens} * (r.n_heads + pool.n_kv_heads);
  with_types(r.q.dtype, pool.dtype, [&](auto q, auto t) {
    launch_grid(stream, ceil_div(n_heads * pool.head_dim / 2, kThreads), 0,
                rope_append<decltype(q), decltype(t)>, r);
  });
}

}  // namespace kvext::cuda
