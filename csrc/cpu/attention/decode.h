// Attention of a few queries over one split of a row's keys. Vectors run along the head dimension,
// and K and V are read straight from their pages and widened in registers.
// Bound by memory: K and V are read once for all the queries, and prefetched a block ahead.
#pragma once

#include "cpu/attention/tile.h"

namespace kvext::cpu {
namespace {

constexpr int kQueriesAtOnce = kRegisters == 32 ? 4 : 3;

inline void scale_block(float* row, const float* scales) {
  for (int i = 0; i < kBlockKeys; i += kLanes) store(row + i, load(row + i) * load(scales + i));
}

// scores [kQueries, kBlockKeys] = q [kQueries, padded] . keys
template <int kQueries, class T>
void score_keys(const KeyBlock<T>& block, const float* q, int dim, int padded, float* scores,
                bool fetch_values) {
  for (int key = 0; key < block.size; key += 4) {
    Vec dots[kQueries][4] = {};
    const auto add = [&](int i, int n) __attribute__((always_inline)) {
      KVEXT_UNROLL
      for (int j = 0; j < 4; ++j) {
        const Vec k = load(block.k[key + j] + i, n);
        KVEXT_UNROLL
        for (int r = 0; r < kQueries; ++r)
          dots[r][j] = fma(load(q + r * padded + i), k, dots[r][j]);
      }
    };
    for (int j = 0; fetch_values && j < 4; ++j) prefetch(block.v[key + j], dim);
    int i = 0;
    for (; i + kLanes <= dim; i += kLanes) add(i, kLanes);
    if (kLanes > 8 && i < dim) add(i, 8);
    KVEXT_UNROLL
    for (int r = 0; r < kQueries; ++r) {
      const Vec4 four = sums(dots[r][0], dots[r][1], dots[r][2], dots[r][3]);
      std::memcpy(scores + r * kBlockKeys + key, &four, sizeof four);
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
template <int kQueries, int kVectors, int kWidth, class T>
void add_values(const KeyBlock<T>& block, const float* weights, int first, float* states,
                int stride, const KeyBlock<T>* next) {
  Vec sums[kQueries][kVectors] = {};
  for (int key = 0; key < block.size; ++key) {
    if (next) prefetch(next->k[key] + first, kVectors * kWidth);
    KVEXT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec value = load(block.v[key] + first + v * kLanes, kWidth);
      KVEXT_UNROLL
      for (int r = 0; r < kQueries; ++r) {
        sums[r][v] = fma(splat(weights[r * kBlockKeys + key]), value, sums[r][v]);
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

// Writes a softmax state for each of the tile's queries, over the keys [begin, end).
template <class T>
void attend_split(const Attention& a, const Tile& tile, int kv_head, int begin, int end,
                  float* states) {
  const int n_queries = tile.n_tokens * a.group();
  const int dim = a.pool.head_dim, padded = padded_dim(a), stride = state_size(a);
  KeyBlock<T> blocks[2], *block = blocks, *next = blocks + 1;
  if (begin < end) {
    block->locate(a.pool, tile.pages, kv_head, begin, end);
    for (int key = 0; key < block->size; ++key) prefetch(block->k[key], dim);
  }
  float* q = static_cast<float*>(task_scratch(sizeof(float) * n_queries * padded));
  std::fill_n(states, n_queries * stride, 0.0f);
  for (int i = 0; i < n_queries; ++i) {
    load_query(a, query_of(a, tile, kv_head, i), q + i * padded);
    states[i * stride + padded] = kLowest;
  }

  for (int left = end - begin; left > 0; left -= kBlockKeys, std::swap(block, next)) {
    const bool has_next = left > kBlockKeys;
    if (has_next) next->locate(a.pool, tile.pages, kv_head, block->first + kBlockKeys, end);
    block->read_scales(a.pool, tile.pages, kv_head);
    const bool is_masked = tile.is_masked(block->first, block->size);
    if (is_masked) block->move_faults_to_keys(dim);
    const bool all_seen = (tile.tokens || tile.n_tokens == 1) && block->size == kBlockKeys &&
                          !a.sparsity.block_size && !is_masked;
    for (int first = 0; first < n_queries; first += kQueriesAtOnce) {
      with_count<kQueriesAtOnce>(n_queries - first, [&](auto n) {
        alignas(64) float scores[n * kBlockKeys];
        float* state = states + first * stride;
        score_keys<n>(*block, q + first * padded, dim, padded, scores, first == 0);
        for (int r = 0; r < n; ++r) {
          float* row = scores + r * kBlockKeys;
          if (block->kIsScaled) scale_block(row, block->k_scales);
          if (a.score_cap) cap_scores(a, row, ceil_div(block->size, kLanes) * kLanes);
          if (!all_seen) {
            mask(a, query_of(a, tile, kv_head, first + r), block->first, block->size, row, 1);
          }
          weigh(row, state + r * stride, padded);
          if (block->kIsScaled) scale_block(row, block->v_scales);
        }
        const KeyBlock<T>* ahead = first == 0 && has_next ? next : nullptr;
        const int whole = dim / kLanes * kLanes;
        for (int i = 0; i < whole; i += 4 * kLanes) {
          with_count<4>((whole - i) / kLanes, [&](auto n_vectors) {
            add_values<n, n_vectors, kLanes>(*block, scores, i, state, stride, ahead);
          });
        }
        if constexpr (kLanes > 8) {
          if (whole < dim) add_values<n, 1, 8>(*block, scores, whole, state, stride, ahead);
        }
      });
    }
  }
}

}  // namespace
}  // namespace kvext::cpu
