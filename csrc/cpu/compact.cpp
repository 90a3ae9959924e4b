// Moves K and V from one slot to another in every layer, as if all reads came before any write.
//   src_slots, dst_slots  [n_moves]; a move with either slot outside the pool is skipped
// Bound by memory. The heads of each layer's K and V are independent, so a task makes all the
// moves, in order, for a few of them.
#include "cpu/copy.h"
#include "cpu/kernels.h"
#include "cpu/slot_set.h"

namespace kvext::cpu {
namespace {

struct Move {
  int src_page, src_offset, dst_page, dst_offset;
  // If an earlier move overwrites this move's source, the source is first saved in scratch memory.
  // This is its index there, or -1.
  int staged_at;
};

// The moves that change something.
struct Moves {
  void list(const Compact& c) {
    all.clear();
    all.reserve(c.n_moves);
    n_staged = 0;
    const int size = c.pool.page_size;
    SlotSet written(c.n_moves);
    for (int i = 0; i < c.n_moves; ++i) {
      const int src = c.src_slots[i], dst = c.dst_slots[i];
      if (!c.is_move(i) || src == dst) continue;
      all.push_back(
          {src / size, src % size, dst / size, dst % size, written.has(src) ? n_staged++ : -1});
      written.add(dst);
    }
  }

  std::vector<Move> all;
  int n_staged = 0;
};

// Makes all the moves for `n_heads` neighbouring heads, from `head` on.
void move_heads(const Pool& pool, const Pages& pages, int layer, int head, int n_heads,
                const Moves& moves) {
  const int64_t bytes = pool.head_bytes();
  char* staged = static_cast<char*>(task_scratch(moves.n_staged * bytes * n_heads));
  const auto in_page = [&](int page, int offset) {
    return Strided{pages.at<char>(page, head, offset, layer), pages.head_stride};
  };
  const auto in_scratch = [&](int place) {
    return Strided{staged + place * bytes * n_heads, bytes};
  };
  Copier copier(bytes);
  for (const Move& move : moves.all) {
    if (move.staged_at < 0) continue;
    copier.add(in_scratch(move.staged_at), in_page(move.src_page, move.src_offset), n_heads);
  }
  for (const Move& move : moves.all) {
    const bool is_staged = move.staged_at >= 0;
    copier.add(in_page(move.dst_page, move.dst_offset),
               is_staged ? in_scratch(move.staged_at) : in_page(move.src_page, move.src_offset),
               n_heads);
  }
  copier.finish();
}

// Returns how many heads a task takes. Each is a stream through memory, and a few streams are
// faster than one. But every thread should get a task.
int heads_at_once(const Pool& pool, int n_threads) {
  const int64_t n_all = int64_t{pool.n_layers} * 2 * pool.n_kv_heads;
  int n_heads = 4;
  while (n_heads > 1 && (pool.n_kv_heads % n_heads || n_all / n_heads < n_threads)) --n_heads;
  return n_heads;
}

}  // namespace

void add_stages(Program& program, const Compact& c) {
  const auto moves = std::make_shared<Moves>();
  const Pool pool = c.pool;
  const Program* team = &program;
  program.add(1, [=](int64_t) { moves->list(c); });
  const auto n_tasks = [=] {
    return int64_t{pool.n_layers} * 2 * pool.n_kv_heads / heads_at_once(pool, team->n_threads());
  };
  program.add_counted(n_tasks, [=](int64_t task) {
    const int n_heads = heads_at_once(pool, team->n_threads());
    const int64_t half = task * n_heads / pool.n_kv_heads;  // K or V of some layer
    const int head = task * n_heads % pool.n_kv_heads;
    move_heads(pool, half % 2 ? pool.v : pool.k, half / 2, head, n_heads, *moves);
  });
}

}  // namespace kvext::cpu
