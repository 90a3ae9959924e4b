// Copies each new token's K and V into its slot.
//   k, v   [n_tokens, n_kv_heads, head_dim]
//   slots  [n_tokens]; a slot outside the pool is skipped
// Bound by memory.
#include <cstring>

#include "cpu/kernels.h"

namespace kvext::cpu {

void add_stages(Program& program, const Append& a) {
  const int64_t token_bytes = int64_t{2} * a.pool.n_kv_heads * a.pool.head_bytes();
  program.add_items(a.n_tokens, token_bytes, [a](int64_t token) {
    const Pool& pool = a.pool;
    const int slot = a.slots[token];
    if (!pool.has_slot(slot)) return;
    for (int head = 0; head < pool.n_kv_heads; ++head) {
      std::memmove(pool.at_slot<char>(0, slot, head), a.k.at<char>(token, head), pool.head_bytes());
      std::memmove(pool.at_slot<char>(1, slot, head), a.v.at<char>(token, head), pool.head_bytes());
    }
  });
}

}  // namespace kvext::cpu
