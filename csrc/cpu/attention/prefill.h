// Many queries against a run of keys. Each lane is a query, so both products are plain matrix
// multiplications and the softmax never sums across lanes.
// Bound by arithmetic: a block of K and V is widened once for the whole tile.
#pragma once

#include "cpu/attention/tile.h"

namespace kvext::cpu {
namespace {

constexpr int kStripVectors = 3, kStripQueries = kStripVectors * kLanes;
constexpr int kStripRows = kRegisters == 32 ? 8 : 4;  // divides every head size

// One float for each query of a strip. A tile's last strip may use fewer of the vectors.
struct Strip {
  Vec part[kStripVectors];

  float& operator[](int query) { return reinterpret_cast<float*>(part)[query]; }
};

// out[r] = fade * out[r] + sum over i of a[r * row_stride + i * stride] * b[i]; no fade: from 0.
template <int kVectors>
inline void multiply_strips(Strip* out, const Strip* fade, const float* a, int row_stride,
                            int stride, const Strip* b, int depth) {
  Vec sums[kStripRows][kVectors] = {};
  for (int i = 0; i < depth; ++i, a += stride) {
    Vec column[kVectors];
    KVEXT_UNROLL
    for (int h = 0; h < kVectors; ++h) column[h] = b[i].part[h];
    KVEXT_UNROLL
    for (int r = 0; r < kStripRows; ++r) {
      const Vec factor = splat(a[r * row_stride]);
      KVEXT_UNROLL
      for (int h = 0; h < kVectors; ++h) sums[r][h] = fma(factor, column[h], sums[r][h]);
    }
  }
  KVEXT_UNROLL
  for (int r = 0; r < kStripRows; ++r) {
    KVEXT_UNROLL
    for (int h = 0; h < kVectors; ++h) {
      out[r].part[h] = fade ? fma(fade->part[h], out[r].part[h], sums[r][h]) : sums[r][h];
    }
  }
}

// Turns scores into weights, and leaves the factor that moves earlier sums to the new top.
template <int kVectors>
inline void weigh(Strip* scores, int n_keys, Strip& top, Strip& total, Strip& fade) {
  Vec tops[kVectors], weights[kVectors] = {};
  std::copy_n(top.part, kVectors, tops);
  for (int key = 0; key < n_keys; ++key) {
    KVEXT_UNROLL
    for (int h = 0; h < kVectors; ++h) tops[h] = max(tops[h], scores[key].part[h]);
  }
  for (int key = 0; key < n_keys; ++key) {
    KVEXT_UNROLL
    for (int h = 0; h < kVectors; ++h) {
      weights[h] += scores[key].part[h] = exp2(scores[key].part[h] - tops[h]);
    }
  }
  for (int h = 0; h < kVectors; ++h) {
    fade.part[h] = exp2(top.part[h] - tops[h]);
    total.part[h] = fma(total.part[h], fade.part[h], weights[h]);
    top.part[h] = tops[h];
  }
}

template <class T>
inline void widen(float* to, const T* from, int n, float scale) {
  if constexpr (!KeyBlock<T>::kIsScaled) return convert(to, from, n);
  for (int i = 0; i < n; i += kLanes) store(to + i, load(from + i, n - i) * scale);
}

// Over the keys [begin, end). It leaves a state for each query or, without `splits`, its result.
// In a run of tokens, the spans must not move backwards from one to the next.
template <class T>
void attend_tile(const Attention& a, const Tile& tile, int kv_head, int begin, int end,
                 float* splits) {
  const int dim = a.pool.head_dim, n_queries = tile.n_tokens * a.group();
  const int n_strips = ceil_div(n_queries, kStripQueries);
  // A strip's state: q [dim], weighted values [dim], top score, total weight.
  const int strip_size = 2 * dim + 2;
  const int pitch = dim + 16;  // keeps a column of V from crowding into a few cache sets
  const int64_t state_bytes = sizeof(Strip) * n_strips * strip_size;
  Strip* states =
      static_cast<Strip*>(task_scratch(state_bytes + sizeof(float) * 2 * kBlockKeys * pitch));
  float* k = reinterpret_cast<float*>(states + n_strips * strip_size);
  float* v = k + kBlockKeys * pitch;
  const auto query = [&](int index) { return query_of(a, tile, kv_head, index); };

  KeyBlock<T> block{};
  if (begin < end) block.locate(a.pool, tile.pages, kv_head, begin, end);
  for (int key = 0; key < block.size; ++key)
    prefetch(block.k[key], dim), prefetch(block.v[key], dim);

  float head[kMaxHeadDim];
  std::memset(states, 0, state_bytes);
  for (int i = 0; i < n_queries; ++i) {
    Strip* state = states + i / kStripQueries * strip_size;
    load_query(a, query(i), head);
    for (int d = 0; d < dim; ++d) state[d][i % kStripQueries] = head[d];
    state[2 * dim][i % kStripQueries] = kLowest;
  }

  for (int64_t from = begin; from < end; from += kBlockKeys) {
    const int size = block.size;
    block.read_scales(a.pool, tile.pages, kv_head);
    for (int key = 0; key < kBlockKeys; ++key) {
      widen(k + key * pitch, block.k[key], dim, block.k_scales[key]);
      widen(v + key * pitch, block.v[key], dim, block.v_scales[key]);
    }
    const bool has_next = from + kBlockKeys < end;
    if (has_next) block.locate(a.pool, tile.pages, kv_head, from + kBlockKeys, end);
    for (int first = 0; first < n_queries; first += kStripQueries) {
      const int count = std::min(kStripQueries, n_queries - first);
      const KeySpan earliest = a.span(query(first).token);
      const KeySpan latest = a.span(query(first + count - 1).token);
      const int n_keys = std::min<int64_t>(size, latest.end - from);
      if (n_keys <= 0 || earliest.begin >= from + n_keys) continue;

      with_count<kStripVectors>(ceil_div(count, kLanes), [&](auto n) {
        Strip *q = states + first / kStripQueries * strip_size, *values = q + dim;
        Strip scores[kBlockKeys], fade;
        for (int key = 0; key < n_keys; key += kStripRows) {
          for (int i = key; has_next && first == 0 && i < key + kStripRows; ++i) {
            prefetch(block.k[i], dim), prefetch(block.v[i], dim);
          }
          multiply_strips<n>(scores + key, nullptr, k + key * pitch, pitch, 1, q, dim);
        }
        if (latest.begin > from || earliest.end < from + n_keys || a.sparsity.block_size) {
          for (int i = 0; i < count; ++i) {
            mask(a, query(first + i), from, n_keys, &scores[0][i], kStripQueries);
          }
        }
        weigh<n>(scores, n_keys, values[dim], values[dim + 1], fade);
        for (int d = 0; d < dim; d += kStripRows) {
          multiply_strips<n>(values + d, &fade, v + d, 1, pitch, scores, n_keys);
        }
      });
    }
  }

  for (int i = 0; i < n_queries; ++i) {
    Strip* values = states + i / kStripQueries * strip_size + dim;
    const int lane = i % kStripQueries, padded = padded_dim(a);
    float* to = splits ? splits + i * state_size(a) : head;
    for (int d = 0; d < padded; ++d) to[d] = d < dim ? values[d][lane] : 0;
    const float top = values[dim][lane], total = values[dim + 1][lane];
    if (splits) {
      to[padded] = top, to[padded + 1] = total;
    } else {
      store_result(a, query(i), head, top, total);
    }
  }
}

}  // namespace
}  // namespace kvext::cpu
