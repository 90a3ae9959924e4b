// Moves K and V from one slot to another in every layer, as if all reads came before any write.
//   src_slots, dst_slots  [n_moves]; a move with either slot outside the pool is skipped
// Bound by memory. Each head of each layer's K or V is independent, so it is one item of work.
#include <cstring>

#include "cpu/kernels.h"

namespace kvext::cpu {
namespace {

// Returns whether a move may overwrite a later move's source. That cannot happen if the sources
// ascend and each moves to a lower slot.
bool needs_staging(const Compact& c) {
  int last_source = -1;
  for (int i = 0; i < c.n_moves; ++i) {
    if (!c.is_move(i)) continue;
    if (c.src_slots[i] <= last_source || c.dst_slots[i] > c.src_slots[i]) return true;
    last_source = c.src_slots[i];
  }
  return false;
}

}  // namespace

void add_stages(Program& program, const Compact& c) {
  const int64_t bytes = c.pool.head_bytes();
  const int64_t n_items = int64_t{c.pool.n_layers} * 2 * c.pool.n_kv_heads;
  program.add_items(n_items, c.n_moves * bytes, [c, bytes](int64_t item) {
    const auto at = [&, n = c.pool.n_kv_heads](int slot) {
      return c.pool.at_slot<char>(item / n % 2, slot, item % n, item / n / 2);
    };
    const auto for_moves = [&](auto copy) {
      for (int i = 0; i < c.n_moves; ++i) {
        if (c.is_move(i) && c.src_slots[i] != c.dst_slots[i]) copy(i);
      }
    };
    if (needs_staging(c)) {
      char* staged = static_cast<char*>(task_scratch(c.n_moves * bytes));
      for_moves([&](int i) { std::memcpy(staged + i * bytes, at(c.src_slots[i]), bytes); });
      for_moves([&](int i) { std::memcpy(at(c.dst_slots[i]), staged + i * bytes, bytes); });
    } else {
      for_moves([&](int i) { std::memmove(at(c.dst_slots[i]), at(c.src_slots[i]), bytes); });
    }
  });
}

}  // namespace kvext::cpu
