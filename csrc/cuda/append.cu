// Copies each new token's K and V into its slot.
//   k, v   [n_tokens, n_kv_heads, head_dim]
//   slots  [n_tokens]; a slot outside the pool is skipped
// Bound by memory: a thread moves 16 bytes of K and 16 of V.
#include "cuda/device.cuh"

namespace kvext::cuda {
namespace {

__global__ void append(Append a) {
  const int n_pieces = a.pool.head_bytes() / sizeof(uint4);
  const int64_t index = thread_index(), token = index / (n_pieces * a.pool.n_kv_heads);
  if (token >= a.n_tokens) return;
  const int slot = a.slots[token];
  if (!a.pool.has_slot(slot)) return;
  const int within = index - token * n_pieces * a.pool.n_kv_heads;
  const int head = within / n_pieces, piece = within % n_pieces;
  const uint4 k = a.k.at<uint4>(token, head)[piece], v = a.v.at<uint4>(token, head)[piece];
  a.pool.at_slot<uint4>(0, slot, head)[piece] = k;
  a.pool.at_slot<uint4>(1, slot, head)[piece] = v;
}

}  // namespace

void add_launches(Plan& plan, const Append& a) {
  const int64_t bytes = int64_t{a.n_tokens} * a.pool.n_kv_heads * a.pool.head_bytes();
  add_launch(plan, {ceil_div(bytes / sizeof(uint4), kThreads)}, append, a);
}

}  // namespace kvext::cuda
