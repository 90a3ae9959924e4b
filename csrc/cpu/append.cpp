// Copies each new token's K and V into its slot.
//   k, v   [n_tokens, n_kv_heads, head_dim]
//   slots  [n_tokens]; a slot outside the pool is skipped
// Bound by memory.
#include <algorithm>

#include "cpu/copy.h"
#include "cpu/kernels.h"

namespace kvext::cpu {

void add_stages(Program& program, const Append& a) {
  constexpr int64_t kTaskBytes = 256 << 10;
  const Pool pool = a.pool;
  const int64_t token_bytes = int64_t{2} * pool.n_kv_heads * pool.head_bytes();
  const int64_t per_task = ceil_div(kTaskBytes, std::max<int64_t>(token_bytes, 1));
  program.add(ceil_div(a.n_tokens, per_task), [=](int64_t task) {
    Copier copier(pool.head_bytes());
    const int64_t end = std::min<int64_t>(a.n_tokens, (task + 1) * per_task);
    for (int64_t token = task * per_task; token < end; ++token) {
      const int slot = a.slots[token];
      if (!pool.has_slot(slot)) continue;
      copier.add({pool.at_slot<char>(false, slot, 0), pool.k.head_stride},
                 {a.k.at<char>(token), a.k.head_stride}, pool.n_kv_heads);
      copier.add({pool.at_slot<char>(true, slot, 0), pool.v.head_stride},
                 {a.v.at<char>(token), a.v.head_stride}, pool.n_kv_heads);
    }
    copier.finish();
  });
}

}  // namespace kvext::cpu
