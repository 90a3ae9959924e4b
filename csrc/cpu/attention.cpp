// softmax(scale * q . K) V over pages, where each query token names its row and its keys.
//   q, out      [n_tokens, n_heads, head_dim]
//   page_table  [n_rows, table_width]; a bad row, length or page gives NaN and is never followed
// It runs in three stages: cut the work into tiles, attend, and merge the splits. The tiles are
// planned when the program runs, so a recorded step works for any lengths.
// Decode is bound by memory (attention/decode.h), and prefill by arithmetic (attention/prefill.h).
#include "cpu/attention/decode.h"
#include "cpu/attention/plan.h"
#include "cpu/attention/prefill.h"

namespace kvext::cpu {
namespace {

// Returns a task's softmax states. A tile's states are [n_splits, n_kv_heads, the tile's queries].
float* states_of(const Attention& a, const Tile& tile, const Scratch& states, int64_t task) {
  return states.as<float>() + (tile.first_state + task * tile.n_tokens * a.group()) * state_size(a);
}

// Returns how many KV heads one thread takes together. More heads make longer reads, but the
// threads must each get enough tasks. A head's result does not depend on it.
int heads_at_once(const Attention& a, const Plan& plan, int n_threads) {
  if (plan.has_large_tiles) return 1;
  int n_heads = a.pool.n_kv_heads;
  for (; n_heads > 1; --n_heads) {
    const int64_t n_tasks = plan.n_tasks / n_heads;
    if (a.pool.n_kv_heads % n_heads == 0 && (n_tasks % n_threads == 0 || n_tasks >= 8 * n_threads))
      break;
  }
  return n_heads;
}

// Runs `n_heads` of the plan's tasks, from `task` on. They differ only in their KV heads.
void attend(const Attention& a, const Plan& plan, const Scratch& states, int64_t task,
            int n_heads) {
  const auto starts_later = [](int64_t t, const Tile& tile) { return t < tile.first_task; };
  const Tile& tile = std::upper_bound(plan.tiles.begin(), plan.tiles.end(), task, starts_later)[-1];
  task -= tile.first_task;
  const int kv_head = task % a.pool.n_kv_heads;
  const auto edge = [&](int64_t split) {
    const int64_t n_blocks = ceil_div(tile.end - tile.begin, kBlockKeys);
    const int64_t n_before = n_blocks * split / std::max(tile.n_splits, 1);
    return int(std::min<int64_t>(tile.end, tile.begin + n_before * kBlockKeys));
  };
  const int begin = edge(task / a.pool.n_kv_heads), end = edge(task / a.pool.n_kv_heads + 1);
  float* own = tile.n_splits ? states_of(a, tile, states, task) : nullptr;
  with_page_type(a.pool.dtype, [&](auto t) {
    using T = decltype(t);
    if (!has_many_queries(a, tile))
      return attend_split<T>(a, tile, kv_head, n_heads, begin, end, own);
    auto loop = attend_tile<T, FloatProducts>;
    if constexpr (std::is_same_v<T, Half> || std::is_same_v<T, int8_t>) {
      if (a.takes_integers) loop = attend_tile<T, IntegerProducts>;
    }
    loop(a, tile, kv_head, begin, end, own);
  });
}

// Merges the softmax states of all the tiles and splits that cover a token's keys, by log-sum-exp.
void merge(const Attention& a, const Plan& plan, const Scratch& states, int token) {
  const int padded = padded_dim(a), group = a.group();
  for (int head = 0; head < a.n_heads; ++head) {
    float top = kLowest, total = 0, values[kMaxHeadDim];
    const auto for_states = [&](auto body) {
      for (int at = plan.first_share[token]; at >= 0; at = plan.shares[at].next) {
        const Tile& tile = plan.tiles[plan.shares[at].tile];
        if (!tile.pages) total = std::numeric_limits<float>::quiet_NaN();
        const int query = plan.shares[at].index * group + head % group;
        for (int split = 0; split < tile.n_splits; ++split) {
          const int task = split * a.pool.n_kv_heads + head / group;
          body(states_of(a, tile, states, task) + query * state_size(a));
        }
      }
    };
    std::fill_n(values, padded, 0.0f);
    for_states([&](const float* state) { top = std::max(top, state[padded]); });
    for_states([&](const float* state) {
      const Vec rescale = exp2(splat(state[padded] - top));
      total += rescale[0] * state[padded + 1];
      for (int i = 0; i < padded; i += kLanes) {
        store(values + i, fma(rescale, load(state + i), load(values + i)));
      }
    });
    store_result(a, {token, head}, values, top, total);
  }
}

}  // namespace

template <>
void add_vector_stages<kInstructionSet>(Program& program, const Attention& a) {
  const auto plan = std::make_shared<Plan>();
  Scratch* states = &program.scratch;
  const Program* team = &program;
  program.add(1, [=](int64_t) {
    plan->make(a);
    plan->heads_at_once = heads_at_once(a, *plan, team->n_threads());
    states->reserve(plan->n_states * state_size(a) * sizeof(float));
  });
  const auto attend_heads = [=](int64_t task) {
    attend(a, *plan, *states, task * plan->heads_at_once, plan->heads_at_once);
  };
  program.add_counted([=] { return plan->n_tasks / plan->heads_at_once; }, attend_heads,
                      {"attention", 0, {}});
  if (a.n_tokens == 1) return program.add(1, [=](int64_t) { merge(a, *plan, *states, 0); });
  program.add_counted([=] { return int64_t(plan->merged.size()); },
                      [=](int64_t i) { merge(a, *plan, *states, plan->merged[i]); });
}

}  // namespace kvext::cpu
