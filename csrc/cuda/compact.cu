// Moves K and V from one slot to another in every layer, as if all reads came before any write:
// one launch gathers into a staging buffer, and a second scatters it.
//   src_slots, dst_slots  [n_moves]; a move with either slot outside the pool is skipped
// Bound by memory: a thread moves 16 bytes of K and 16 of V.
#include "cuda/device.cuh"

namespace kvext::cuda {
namespace {

// staged is [2, n_layers, n_kv_heads, n_moves, pieces of a head].
template <bool kScatter>
__global__ void move(Compact c, uint4* staged, int64_t n_threads) {
  const int64_t index = thread_index();
  if (index >= n_threads) return;
  const int n_pieces = c.pool.head_bytes() / sizeof(uint4);
  const int64_t vector = index / n_pieces, plane = vector / c.n_moves, i = vector % c.n_moves;
  if (!c.is_move(i) || c.src_slots[i] == c.dst_slots[i]) return;
  const int slot = kScatter ? c.dst_slots[i] : c.src_slots[i];
  const int head = plane % c.pool.n_kv_heads, layer = plane / c.pool.n_kv_heads;
  uint4* k = c.pool.at_slot<uint4>(0, slot, head, layer) + index % n_pieces;
  uint4* v = c.pool.at_slot<uint4>(1, slot, head, layer) + index % n_pieces;
  if (kScatter) {
    *k = staged[index], *v = staged[n_threads + index];
  } else {
    staged[index] = *k, staged[n_threads + index] = *v;
  }
}

}  // namespace

void launch(const Stream& stream, const Compact& c) {
  const int64_t bytes =
      int64_t{c.n_moves} * c.pool.n_layers * c.pool.n_kv_heads * c.pool.head_bytes();
  const int64_t n_threads = bytes / sizeof(uint4);
  uint4* staged = static_cast<uint4*>(stream.workspace(2 * bytes));
  launch_grid(stream, ceil_div(n_threads, kThreads), 0, move<false>, c, staged, n_threads);
  launch_grid(stream, ceil_div(n_threads, kThreads), 0, move<true>, c, staged, n_threads);
}

}  // namespace kvext::cuda
