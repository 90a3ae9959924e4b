// Attention of a few queries over one split of a row's keys. Vectors run along the head dimension,
// and K and V are read straight from their pages and widened in registers.
// Bound by memory: K and V are read once for all the queries, and prefetched half a block ahead.
#pragma once

#include "cpu/attention/tile.h"

namespace kvext::cpu {
namespace {

constexpr int kQueriesAtOnce = 4;

inline void scale_block(float* row, const float* scales) {
  for (int i = 0; i < kBlockKeys; i += kLanes) store(row + i, load(row + i) * load(scales + i));
}

// scores [kQueries, kBlockKeys] = q [kQueries, padded] . keys.
// It calls `ahead.tick()`, which prefetches a little, once for every four keys.
template <int kQueries, class T>
void score_keys(const KeyBlock<T>& block, const float* q, int dim, int padded, float* scores,
                Prefetcher<T>& ahead) {
  constexpr int kKeys = kQueries * 5 < kRegisters ? 4 : 2;  // as many as the registers allow
  for (int first = 0; first < block.size; first += kKeys) {
    if (first % 4 == 0) ahead.tick();
    Vec dots[kQueries * kKeys] = {};
    const auto add = [&](int i, int n) __attribute__((always_inline)) {
      Vec queries[kQueries];
      KVEXT_UNROLL
      for (int r = 0; r < kQueries; ++r) queries[r] = load(q + r * padded + i);
      KVEXT_UNROLL
      for (int j = 0; j < kKeys; ++j) {
        const Vec k = load(block.k[first + j] + i, n);
        KVEXT_UNROLL
        for (int r = 0; r < kQueries; ++r) {
          dots[r * kKeys + j] = fma(queries[r], k, dots[r * kKeys + j]);
        }
      }
    };
    int i = 0;
    _Pragma("GCC unroll 2") for (; i + kLanes <= dim; i += kLanes) add(i, kLanes);
    if (kLanes > 8 && i < dim) add(i, 8);
    Vec4 totals[kQueries * kKeys / 4];
    KVEXT_UNROLL
    for (int j = 0; j < kQueries * kKeys; j += 4) {
      totals[j / 4] = sums(dots[j], dots[j + 1], dots[j + 2], dots[j + 3]);
    }
    KVEXT_UNROLL
    for (int r = 0; r < kQueries; ++r) {
      std::memcpy(scores + r * kBlockKeys + first, reinterpret_cast<float*>(totals) + r * kKeys,
                  kKeys * sizeof(float));
    }
  }
}

// The online softmax: converts a block's scores to weights in place, and rescales the state if the
// block has a new top score.
inline void weigh(float* scores, float* state, int padded) {
  float &top = state[padded], &total = state[padded + 1];
  Vec tops = splat(top), weights{};
  for (int i = 0; i < kBlockKeys; i += kLanes) tops = max(tops, load(scores + i));
  const float new_top = largest(tops);
  for (int i = 0; i < kBlockKeys; i += kLanes) {
    const Vec weight = exp2(load(scores + i) - new_top);
    store(scores + i, weight);
    weights += weight;
  }
  if (new_top > top) {
    const Vec rescale = exp2(splat(top - new_top));
    for (int i = 0; i < padded; i += kLanes) store(state + i, load(state + i) * rescale);
    top = new_top, total *= rescale[0];
  }
  total += sum(weights);
}

// Adds weights [kQueries, kBlockKeys] . values to `kVectors` vectors of each state, from `first`.
// It prefetches as `score_keys` does. The keys past the block's size have weights of zero.
template <int kQueries, int kVectors, int kWidth, class T>
void add_values(const KeyBlock<T>& block, const float* weights, int first, float* states,
                int stride, Prefetcher<T>& ahead) {
  Vec sums[kQueries][kVectors] = {};
  for (int key = 0; key < block.size;) {
    ahead.tick();
    _Pragma("GCC unroll 4") for (const int end = key + 4; key < end; ++key) {
      Vec splats[kQueries];
      KVEXT_UNROLL
      for (int r = 0; r < kQueries; ++r) splats[r] = splat(weights[r * kBlockKeys + key]);
      KVEXT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec value = load(block.v[key] + first + v * kLanes, kWidth);
        KVEXT_UNROLL
        for (int r = 0; r < kQueries; ++r) sums[r][v] = fma(splats[r], value, sums[r][v]);
      }
    }
  }
  KVEXT_UNROLL
  for (int r = 0; r < kQueries; ++r) {
    KVEXT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* to = states + r * stride + first + v * kLanes;
      store(to, load(to) + sums[r][v]);
    }
  }
}

// Returns how many vectors of a value `add_values` takes at a time, as the registers allow.
constexpr int value_vectors(int n_queries) { return n_queries * 5 < kRegisters ? 4 : 2; }

// Adds one block of keys to the softmax states of one KV head's queries. It prefetches the block's
// values while it reads the keys, and then the keys of `next`, which may be null.
template <class T>
void attend_block(const Attention& a, const Tile& tile, int kv_head, KeyBlock<T>& block,
                  const KeyBlock<T>* next, const float* q, float* states) {
  const int n_queries = tile.n_tokens * a.group();
  const int dim = a.pool.head_dim, padded = padded_dim(a), stride = state_size(a);
  const int whole = dim / kLanes * kLanes;
  block.read_scales(a.pool, tile.pages, kv_head);
  const bool is_masked = tile.is_masked(block.first, block.size);
  if (is_masked) block.move_faults_to_keys(dim);
  const bool all_seen = (tile.tokens || tile.n_tokens == 1) && block.size == kBlockKeys &&
                        !a.sparsity.block_size && !is_masked;
  for (int first = 0; first < n_queries; first += kQueriesAtOnce) {
    with_count<kQueriesAtOnce>(n_queries - first, [&](auto n) {
      constexpr int kVectors = value_vectors(n);
      const int n_ticks = ceil_div(block.size, 4);
      alignas(64) float scores[n * kBlockKeys];
      float* state = states + first * stride;
      Prefetcher<T> own_values(first == 0 ? block.v : nullptr, dim, n_ticks);
      score_keys<n>(block, q + first * padded, dim, padded, scores, own_values);
      for (int r = 0; r < n; ++r) {
        float* row = scores + r * kBlockKeys;
        if (block.kIsScaled) scale_block(row, block.k_scales);
        if (a.score_cap) cap_scores(a, row, ceil_div(block.size, kLanes) * kLanes);
        if (!all_seen)
          mask(a, query_of(a, tile, kv_head, first + r), block.first, block.size, row, 1);
        weigh(row, state + r * stride, padded);
        if (block.kIsScaled) scale_block(row, block.v_scales);
      }
      Prefetcher<T> next_keys(next && first == 0 ? next->k : nullptr, dim,
                              n_ticks * ceil_div(dim, kVectors * kLanes));
      for (int i = 0; i < whole; i += kVectors * kLanes) {
        with_count<kVectors>((whole - i) / kLanes, [&](auto n_vectors) {
          add_values<n, n_vectors, kLanes>(block, scores, i, state, stride, next_keys);
        });
      }
      if constexpr (kLanes > 8) {
        if (whole < dim) add_values<n, 1, 8>(block, scores, whole, state, stride, next_keys);
      }
    });
  }
}

// Writes a softmax state for each of the tile's queries and each of `n_heads` KV heads, over the
// keys [begin, end). A page's heads lie end to end, so a block goes through them all in turn.
template <class T>
void attend_split(const Attention& a, const Tile& tile, int first_head, int n_heads, int begin,
                  int end, float* states) {
  const int n_queries = tile.n_tokens * a.group();
  const int padded = padded_dim(a), stride = state_size(a);
  KeyBlock<T> blocks[2], *block = blocks, *next = blocks + 1;
  if (begin < end) {
    block->locate(a.pool, tile.pages, first_head, begin, end);
    Prefetcher<T>(block->k, a.pool.head_dim, 1).tick();
  }
  float* q = static_cast<float*>(task_scratch(sizeof(float) * n_heads * n_queries * padded));
  std::fill_n(states, n_heads * n_queries * stride, 0.0f);
  for (int i = 0; i < n_heads * n_queries; ++i) {
    load_query(a, query_of(a, tile, first_head + i / n_queries, i % n_queries), q + i * padded);
    states[i * stride + padded] = kLowest;
  }

  for (int64_t from = begin; from < end; from += kBlockKeys) {
    for (int head = 0; head < n_heads; ++head, std::swap(block, next)) {
      const bool is_last_head = head + 1 == n_heads;
      const int64_t next_from = is_last_head ? from + kBlockKeys : from;
      if (next_from < end) {
        next->locate(a.pool, tile.pages, first_head + (is_last_head ? 0 : head + 1), next_from,
                     end);
      }
      attend_block(a, tile, first_head + head, *block, next_from < end ? next : nullptr,
                   q + head * n_queries * padded, states + head * n_queries * stride);
    }
  }
}

}  // namespace
}  // namespace kvext::cpu
