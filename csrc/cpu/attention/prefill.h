// Many queries against all their keys. Each lane is a query, so both products are plain matrix
// multiplications and the softmax never sums across lanes.
// Bound by arithmetic: a block of K and V is widened once for the whole tile.
#pragma once

#include "cpu/attention/tile.h"

namespace kvext::cpu {
namespace {

constexpr int kStripQueries = 2 * kLanes;
constexpr int kStripRows = kRegisters == 32 ? 8 : 4;  // divides every head size

// One float for each query of a strip.
struct Strip {
  Vec half[2];

  float& operator[](int query) { return reinterpret_cast<float*>(half)[query]; }
};

// out[r] = fade * out[r] + sum over i of a[r * row_stride + i * stride] * b[i]; no fade: from 0.
inline void multiply_strips(Strip* out, const Strip* fade, const float* a, int row_stride,
                            int stride, const Strip* b, int depth) {
  Vec sums[kStripRows][2] = {};
  for (int i = 0; i < depth; ++i, a += stride) {
    const Vec low = b[i].half[0], high = b[i].half[1];
    KVEXT_UNROLL
    for (int r = 0; r < kStripRows; ++r) {
      const Vec factor = splat(a[r * row_stride]);
      sums[r][0] = fma(factor, low, sums[r][0]), sums[r][1] = fma(factor, high, sums[r][1]);
    }
  }
  KVEXT_UNROLL
  for (int r = 0; r < kStripRows; ++r) {
    KVEXT_UNROLL
    for (int h = 0; h < 2; ++h) {
      out[r].half[h] = fade ? fma(fade->half[h], out[r].half[h], sums[r][h]) : sums[r][h];
    }
  }
}

// Turns scores into weights, and returns the factor that moves earlier sums to the new top.
inline Strip weigh(Strip* scores, int n_keys, Strip& top, Strip& total) {
  Strip fade;
  for (int h = 0; h < 2; ++h) {
    Vec new_top = top.half[h], weights{};
    for (int key = 0; key < n_keys; ++key) new_top = max(new_top, scores[key].half[h]);
    for (int key = 0; key < n_keys; ++key) {
      weights += scores[key].half[h] = exp2(scores[key].half[h] - new_top);
    }
    fade.half[h] = exp2(top.half[h] - new_top);
    total.half[h] = fma(total.half[h], fade.half[h], weights);
    top.half[h] = new_top;
  }
  return fade;
}

// The tile's spans must not move backwards from one token to the next.
template <class T>
void attend_tile(const Attention& a, const Tile& tile, int kv_head) {
  const int dim = a.pool.head_dim, n_queries = tile.n_tokens * a.group();
  const int n_strips = ceil_div(n_queries, kStripQueries);
  // A strip's state: q [dim], weighted values [dim], top score, total weight.
  const int state_size = 2 * dim + 2;
  const int pitch = dim + 16;  // keeps a column of V from crowding into a few cache sets
  const int64_t state_bytes = sizeof(Strip) * n_strips * state_size;
  Strip* states =
      static_cast<Strip*>(task_scratch(state_bytes + sizeof(float) * 2 * kBlockKeys * pitch));
  float* k = reinterpret_cast<float*>(states + n_strips * state_size);
  float* v = k + kBlockKeys * pitch;
  const auto query = [&](int index) { return query_of(a, tile, kv_head, index); };

  float head[kMaxHeadDim];
  std::memset(states, 0, state_bytes);
  for (int i = 0; i < n_queries; ++i) {
    Strip* state = states + i / kStripQueries * state_size;
    load_query(a, query(i), head);
    for (int d = 0; d < dim; ++d) state[d][i % kStripQueries] = head[d];
    state[2 * dim][i % kStripQueries] = kLowest;
  }

  KeyBlock<T> block;
  for (int64_t from = tile.begin; from < tile.end; from += kBlockKeys) {
    block.locate(a.pool, tile.pages, kv_head, from, tile.end);
    for (int key = 0; key < kBlockKeys; ++key) {
      convert(k + key * pitch, block.k[key], dim), convert(v + key * pitch, block.v[key], dim);
    }
    for (int first = 0; first < n_queries; first += kStripQueries) {
      const int count = std::min(kStripQueries, n_queries - first);
      const KeySpan earliest = a.span(query(first).token);
      const KeySpan latest = a.span(query(first + count - 1).token);
      const int n_keys = std::min(block.size, latest.end - block.first);
      if (n_keys <= 0 || earliest.begin >= block.first + n_keys) continue;

      Strip *q = states + first / kStripQueries * state_size, *values = q + dim;
      Strip scores[kBlockKeys];
      for (int key = 0; key < n_keys; key += kStripRows) {
        multiply_strips(scores + key, nullptr, k + key * pitch, pitch, 1, q, dim);
      }
      if (latest.begin > block.first || earliest.end < block.first + n_keys ||
          a.sparsity.block_size) {
        for (int i = 0; i < count; ++i) {
          mask(a, query(first + i), block.first, n_keys, &scores[0][i], kStripQueries);
        }
      }
      const Strip fade = weigh(scores, n_keys, values[dim], values[dim + 1]);
      for (int d = 0; d < dim; d += kStripRows) {
        multiply_strips(values + d, &fade, v + d, 1, pitch, scores, n_keys);
      }
    }
  }

  for (int i = 0; i < n_queries; ++i) {
    Strip* values = states + i / kStripQueries * state_size + dim;
    const int lane = i % kStripQueries;
    for (int d = 0; d < dim; ++d) head[d] = values[d][lane];
    store_result(a, query(i), head, values[dim][lane], values[dim + 1][lane]);
  }
}

}  // namespace
}  // namespace kvext::cpu
