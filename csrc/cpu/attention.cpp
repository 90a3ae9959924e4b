// softmax(scale * q . K) V over pages, where each query token names its row and its keys.
//   q, out      [n_tokens, n_heads, head_dim]
//   page_table  [n_rows, table_width]; a bad row, length or page gives NaN and is never followed
// Three stages: cut the tokens into tiles, attend, and merge the splits. The cutting happens when
// the program runs, so a recorded step serves any lengths.
#include "cpu/attention/decode.h"
#include "cpu/attention/prefill.h"

namespace kvext::cpu {
namespace {

// Splits depend on a row's own length alone, so its result does not change with the batch or the
// thread count. Capping their number keeps the scratch memory from growing with the context.
constexpr int kSplitKeys = 512, kMaxSplits = 32;
constexpr int kTileQueries = 192;

struct Plan {
  std::vector<Tile> tiles;
  int64_t n_tasks = 0;
};

// The longest run of tokens, from `token` on, whose spans slide forward through one row.
Tile tile_from(const Attention& a, int token) {
  const KeySpan first = a.span(token);
  Tile tile{first.pages, token, 1, first.begin, first.end, 0, 0, 0};
  for (int begin = first.begin; a.rows && token + tile.n_tokens < a.n_tokens; ++tile.n_tokens) {
    const KeySpan next = a.span(token + tile.n_tokens);
    if ((tile.n_tokens + 1) * a.group() > kTileQueries || next.pages != tile.pages ||
        next.begin < begin || next.begin > tile.end || next.end < tile.end) {
      break;
    }
    begin = next.begin, tile.end = next.end;
  }
  if (tile.begin < tile.end) {
    const int32_t* begin = tile.pages + tile.begin / a.pool.page_size;
    const int32_t* end = tile.pages + ceil_div(tile.end, a.pool.page_size);
    const auto is_bad = [&](int page) { return !a.pool.has_page(page); };
    if (std::count_if(begin, end, is_bad)) tile.pages = nullptr, tile.end = tile.begin;
  }
  if (!tile.pages || tile.n_tokens == 1 || tile.n_tokens * a.group() < kStripQueries) {
    tile.n_splits = std::clamp<int>(ceil_div(tile.end - tile.begin, kSplitKeys), 1, kMaxSplits);
  }
  return tile;
}

void make_plan(const Attention& a, Plan& plan, Scratch& states) {
  int64_t n_tasks = 0, n_states = 0;
  plan.tiles.clear();
  for (int token = 0; token < a.n_tokens; token += plan.tiles.back().n_tokens) {
    Tile& tile = plan.tiles.emplace_back(tile_from(a, token));
    tile.first_task = n_tasks, tile.first_state = n_states;
    n_tasks += int64_t{a.pool.n_kv_heads} * std::max(tile.n_splits, 1);
    n_states += int64_t{tile.n_splits} * tile.n_tokens * a.n_heads;
  }
  states.reserve(n_states * state_size(a) * sizeof(float));
  plan.n_tasks = n_tasks;
}

// A tile's states are [n_splits, n_kv_heads, its queries].
float* states_of(const Attention& a, const Tile& tile, const Scratch& states, int64_t task) {
  return states.as<float>() + (tile.first_state + task * tile.n_tokens * a.group()) * state_size(a);
}

void attend(const Attention& a, const Plan& plan, const Scratch& states, int64_t task) {
  const auto starts_later = [](int64_t t, const Tile& tile) { return t < tile.first_task; };
  const Tile& tile = std::upper_bound(plan.tiles.begin(), plan.tiles.end(), task, starts_later)[-1];
  task -= tile.first_task;
  const int kv_head = task % a.pool.n_kv_heads;
  with_type(a.pool.dtype, [&](auto t) {
    if (tile.n_splits == 0) return attend_tile<decltype(t)>(a, tile, kv_head);
    const auto edge = [&](int64_t split) {
      const int64_t n_blocks = ceil_div(tile.end - tile.begin, kBlockKeys);
      return std::min<int64_t>(tile.end,
                               tile.begin + n_blocks * split / tile.n_splits * kBlockKeys);
    };
    const int64_t split = task / a.pool.n_kv_heads;
    attend_split<decltype(t)>(a, tile, kv_head, edge(split), edge(split + 1),
                              states_of(a, tile, states, task));
  });
}

void merge(const Attention& a, const Tile& tile, const Scratch& scratch) {
  for (int kv_head = 0; tile.n_splits && kv_head < a.pool.n_kv_heads; ++kv_head) {
    for (int i = 0; i < tile.n_tokens * a.group(); ++i) {
      float* states = states_of(a, tile, scratch, kv_head) + i * state_size(a);
      if (!tile.pages) states[padded_dim(a) + 1] = std::numeric_limits<float>::quiet_NaN();
      merge_splits(a, query_of(a, tile, kv_head, i), states, tile.n_splits,
                   int64_t{tile.n_tokens} * a.n_heads * state_size(a));
    }
  }
}

}  // namespace

template <>
void add_vector_stages<kInstructionSet>(Program& program, const Attention& a) {
  const auto plan = std::make_shared<Plan>();
  Scratch* states = &program.scratch;
  program.add(1, [=](int64_t) { make_plan(a, *plan, *states); });
  program.add_counted([=] { return plan->n_tasks; },
                      [=](int64_t task) { attend(a, *plan, *states, task); });
  program.add_counted([=] { return int64_t(plan->tiles.size()); },
                      [=](int64_t tile) { merge(a, plan->tiles[tile], *states); });
}

}  // namespace kvext::cpu
