// Attention of many queries over a run of keys. The queries go in strips, with a SIMD lane for
// each.
// Bound by arithmetic: a block of K and V is converted once for the whole tile.
#pragma once

#include "cpu/attention/products.h"

namespace kvext::cpu {
namespace {

// Attends over the keys [begin, end). It writes each query's softmax state to `splits` or, if that
// is null, writes the final result. In a run of tokens, the ranges of keys must not move backwards
// from one token to the next.
template <class T, class Products>
void attend_tile(const Attention& a, const Tile& tile, int kv_head, int begin, int end,
                 float* splits) {
  constexpr int kStripQueries = Products::kMostVectors * kLanes;
  const int dim = a.pool.head_dim, n_queries = tile.n_tokens * a.group();
  const int n_strips = ceil_div(n_queries, kStripQueries);
  // A strip's state is its Progress, then its queries, then its weighted values [dim].
  const int n_first = sizeof(Progress) / sizeof(Strip), values_at = n_first + padded_dim(a);
  const int strip_size = values_at + dim;
  const int64_t state_bytes = sizeof(Strip) * n_strips * strip_size;
  Strip* states =
      static_cast<Strip*>(task_scratch(state_bytes + sizeof(float) * Products::n_floats(dim)));
  Products products(reinterpret_cast<float*>(states + n_strips * strip_size), dim);
  const auto state_of = [&](int index) { return states + index / kStripQueries * strip_size; };
  const auto progress_of = [&](int index) -> Progress& {
    return *reinterpret_cast<Progress*>(state_of(index));
  };
  const auto query = [&](int index) { return query_of(a, tile, kv_head, index); };

  KeyBlock<T> block{};
  if (begin < end) block.locate(a.pool, tile.pages, kv_head, begin, end);
  for (const auto* heads : {block.k, block.v}) {
    Prefetcher<T>(begin < end ? heads : nullptr, dim, 1).tick();
  }

  float head[kMaxHeadDim];
  std::memset(states, 0, state_bytes);
  for (int i = 0; i < n_queries; ++i) {
    load_query(a, query(i), head);
    products.set_query(state_of(i) + n_first, progress_of(i), i % kStripQueries, head);
    progress_of(i).top[i % kStripQueries] = kLowest;
  }

  for (int64_t from = begin; from < end; from += kBlockKeys) {
    const int size = block.size;
    block.read_scales(a.pool, tile.pages, kv_head);
    const bool is_masked = tile.is_masked(from, size);
    if (is_masked) block.move_faults_to_keys(dim);
    products.take(block);
    const bool has_next = from + kBlockKeys < end;
    if (has_next) block.locate(a.pool, tile.pages, kv_head, from + kBlockKeys, end);
    const int n_ticks = n_strips * kBlockKeys / kStripRows;
    Prefetcher<T> next_keys(has_next ? block.k : nullptr, dim, n_ticks);
    Prefetcher<T> next_values(has_next ? block.v : nullptr, dim, n_ticks);
    for (int first = 0; first < n_queries; first += kStripQueries) {
      const int count = std::min(kStripQueries, n_queries - first);
      const KeySpan earliest = a.span(query(first).token);
      const KeySpan latest = a.span(query(first + count - 1).token);
      const int n_keys = std::min<int64_t>(size, latest.end - from);
      if (n_keys <= 0 || earliest.begin >= from + n_keys) continue;

      with_count<Products::kMostVectors>(ceil_div(count, kLanes), [&](auto n) {
        Strip scores[kBlockKeys];
        for (int key = 0; key < n_keys; key += kStripRows) {
          next_keys.tick();
          next_values.tick();
          products.template score<n>(scores, key, state_of(first) + n_first, progress_of(first));
        }
        for (int key = 0; a.score_cap && key < n_keys; ++key) {
          cap_scores(a, &scores[key][0], n * kLanes);
        }
        if (latest.begin > from || earliest.end < from + n_keys || a.sparsity.block_size ||
            is_masked) {
          for (int i = 0; i < count; ++i) {
            mask(a, query(first + i), from, n_keys, &scores[0][i], sizeof(Strip) / sizeof(float));
          }
        }
        products.template add_values<n>(state_of(first) + values_at, progress_of(first), scores,
                                        n_keys);
      });
    }
  }

  for (int i = 0; i < n_queries; ++i) {
    Strip* values = state_of(i) + values_at;
    const int lane = i % kStripQueries, padded = padded_dim(a);
    float* to = splits ? splits + i * state_size(a) : head;
    for (int d = 0; d < padded; ++d) to[d] = d < dim ? values[d][lane] : 0;
    const float top = progress_of(i).top[lane], total = progress_of(i).total[lane];
    if (splits) {
      to[padded] = top, to[padded + 1] = total;
    } else {
      store_result(a, query(i), head, top, total);
    }
  }
}

}  // namespace
}  // namespace kvext::cpu
