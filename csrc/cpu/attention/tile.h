// What attention's decode and prefill loops share: a tile of queries, and a block of keys.
#pragma once

#include <array>
#include <cmath>

#include "cpu/prefetch.h"
#include "cpu/simd/simd.h"

namespace kvext::cpu {
namespace {

constexpr int kBlockKeys = 64;

// Where a running maximum starts. It is finite so that a masked score minus it is not NaN.
constexpr float kLowest = std::numeric_limits<float>::lowest();

// Some tokens' queries, and a run of keys that they read through one page table.
struct Tile {
  const int32_t* pages;  // null after a bad row, length or page, and the result is then NaN
  int first_token, n_tokens;
  int begin, end;
  // If several rows share the keys, this lists their tokens, each of whose spans has every key. If
  // it is null, the tokens are consecutive.
  const int* tokens = nullptr;
  // 0 means that the tile covers all its tokens' keys, and writes their results with no merge.
  int n_splits = 0;
  int64_t first_task = 0, first_state = 0;
  // No token's KeyMask hides any of the keys [clear_begin, clear_end).
  int clear_begin = 0, clear_end = std::numeric_limits<int>::max();

  bool is_masked(int first_key, int n_keys) const {
    return first_key < clear_begin || first_key + n_keys > clear_end;
  }
  int token(int index) const { return tokens ? tokens[index] : first_token + index; }
};

// A query's softmax state is its weighted values, followed by its top score and its total weight.
inline int padded_dim(const Attention& a) { return ceil_div(a.pool.head_dim, kLanes) * kLanes; }
inline int state_size(const Attention& a) { return padded_dim(a) + kLanes; }

// Prefetches into L2 only. Pages lie a multiple of 4 KiB apart, so in L1 they would evict each
// other.
template <class T>
inline void prefetch_elements(const T* first, int count) {
  prefetch<Cache::kL2>(first, count * sizeof(T));
}

// Prefetches a block's keys, or its values, evenly over a number of ticks. It takes the block's
// four quarters in turn, because several streams come from memory faster than one. At the default
// page size, each quarter is a page.
template <class T>
class Prefetcher {
 public:
  // `heads` may be null, and nothing is then prefetched.
  Prefetcher(const T* const* heads, int dim, int n_ticks)
      : heads_(heads), dim_(dim), rate_(heads ? ceil_div(kWhole, n_ticks) : 0) {}

  void tick() {
    due_ = std::min(due_ + rate_, kWhole);
    for (; done_ < due_ / kOneKey; ++done_) {
      prefetch_elements(heads_[done_ % 4 * (kBlockKeys / 4) + done_ / 4], dim_);
    }
  }

 private:
  static constexpr unsigned kOneKey = 1 << 16, kWhole = kBlockKeys * kOneKey;

  const T* const* heads_;
  int dim_;
  unsigned rate_, due_ = 0, done_ = 0;
};

struct Query {
  int token, head;
};

inline Query query_of(const Attention& a, const Tile& tile, int kv_head, int index) {
  return {tile.token(index / a.group()), kv_head * a.group() + index % a.group()};
}

// Loads and scales a query. Scores are kept in base 2, so the scale includes log2(e).
inline void load_query(const Attention& a, Query query, float* to) {
  const int n = a.pool.head_dim;
  with_type(a.q.dtype, [&](auto t) {
    const auto* q = a.q.at<decltype(t)>(query.token, query.head);
    for (int i = 0; i < n; i += kLanes) store(to + i, load(q + i, n - i) * (a.scale * kLog2E));
  });
}

// `values` is the sum of V weighted by 2^(score - top), and `total` the sum of those weights.
inline void store_result(const Attention& a, Query query, const float* values, float top,
                         float total) {
  const int n = a.pool.head_dim;
  float rescale = 1;
  if (a.sinks) {
    const float sink = a.sinks[query.head] * kLog2E, new_top = std::max(top, sink);
    rescale = std::exp2(top - new_top), top = new_top;
    total = total * rescale + std::exp2(sink - top);
  }
  const float scale = total == 0 ? 0 : rescale / total;
  with_type(a.out.dtype, [&](auto t) {
    auto* out = a.out.at<decltype(t)>(query.token, query.head);
    for (int i = 0; i < n; i += kLanes) store(out + i, load(values + i, n - i) * scale, n - i);
  });
  if (a.lse) {
    a.lse[int64_t{query.token} * a.n_heads + query.head] = top / kLog2E + std::log(total);
  }
}

// Returns the bytes of the widest head, all set to `byte`.
constexpr auto filled(uint8_t byte) {
  std::array<uint8_t, kMaxHeadDim * sizeof(float)> bytes{};
  for (uint8_t& each : bytes) each = byte;
  return bytes;
}

// Up to kBlockKeys keys from `first` on. Entries past `size` repeat the last key, so that loops
// need no tail and never read an unused slot.
template <class T>
struct KeyBlock {
  static constexpr bool kIsScaled = std::is_same_v<T, int8_t>;

  void locate(const Pool& pool, const int32_t* pages, int kv_head, int from, int end) {
    first = from, size = std::min(kBlockKeys, end - from);
    int offset = first % pool.page_size;
    pages += first / pool.page_size;
    for (int i = 0; i < size; ++pages, offset = 0) {
      const char* key = pool.k.at<char>(*pages, kv_head, offset);
      const char* value = pool.v.at<char>(*pages, kv_head, offset);
      const int stop = i + std::min(size - i, pool.page_size - offset);
      if constexpr (kIsScaled) {
        const int64_t at = pool.scale_offset(*pages, kv_head, offset);
        for (bool is_v : {false, true}) prefetch_elements(pool.scale_at(is_v, at), stop - i);
      }
      for (; i < stop; ++i) {
        k[i] = reinterpret_cast<const T*>(key), key += pool.k.offset_stride;
        v[i] = reinterpret_cast<const T*>(value), value += pool.v.offset_stride;
      }
    }
    std::fill(k + size, k + kBlockKeys, k[size - 1]);
    std::fill(v + size, v + kBlockKeys, v[size - 1]);
  }

  // This is separate from `locate`, so that the scales that it prefetched have time to arrive.
  void read_scales(const Pool& pool, const int32_t* pages, int kv_head) {
    int offset = first % pool.page_size;
    pages += first / pool.page_size;
    for (int i = 0; kIsScaled && i < size; ++pages, offset = 0) {
      const int n = std::min(size - i, pool.page_size - offset);
      const int64_t at = pool.scale_offset(*pages, kv_head, offset);
      convert(k_scales + i, pool.scale_at(false, at), n);
      convert(v_scales + i, pool.scale_at(true, at), n);
      i += n;
    }
    for (int i = size; kIsScaled && i < kBlockKeys; ++i) k_scales[i] = v_scales[i] = 0;
  }

  // A hidden key's weight of zero would not cancel a value that is not finite. So such a value is
  // replaced by zeros, and its key by NaN, which reaches only the queries that see it.
  __attribute__((noinline)) void move_faults_to_keys(int head_dim) {
    // All ones are NaN in each floating-point type.
    alignas(64) static constexpr auto kNans = filled(0xff), kZeros = filled(0);
    for (int key = 0; key < kBlockKeys; ++key) {
      if constexpr (kIsScaled) {
        if (std::isfinite(v_scales[key])) continue;
        k_scales[key] = std::numeric_limits<float>::quiet_NaN(), v_scales[key] = 0;
      } else {
        Vec zeros{};
        for (int i = 0; i < head_dim; i += kLanes) zeros += load(v[key] + i, head_dim - i) * 0.0f;
        if (sum(zeros) == 0) continue;
        k[key] = reinterpret_cast<const T*>(kNans.data());
        v[key] = reinterpret_cast<const T*>(kZeros.data());
      }
    }
  }

  int first, size;
  const T *k[kBlockKeys], *v[kBlockKeys];
  float k_scales[kBlockKeys], v_scales[kBlockKeys];
};

// Soft-caps `n` scores, a whole number of vectors. They are in base 2, so the cap is scaled too.
// It is not inlined, so that it takes no registers from the loops of models that have no cap.
__attribute__((noinline)) void cap_scores(const Attention& a, float* scores, int n) {
  const float cap = a.score_cap * kLog2E;
  for (int i = 0; i < n; i += kLanes) store(scores + i, cap * tanh(load(scores + i) * (1 / cap)));
}

// Sets to -infinity the scores of the block's keys that the query does not see. The scores lie
// `stride` floats apart.
inline void mask(const Attention& a, Query query, int first_key, int n_keys, float* scores,
                 int stride) {
  const auto hide = [&](int64_t from, int64_t to) {
    for (int64_t i = std::max<int64_t>(from, 0); i < std::min<int64_t>(to, kBlockKeys); ++i) {
      scores[i * stride] = -kInfinity;
    }
  };
  const KeySpan span = a.span(query.token);
  hide(0, span.begin - first_key);
  hide(std::min(n_keys, span.end - first_key), kBlockKeys);
  const int end = std::min(first_key + n_keys, span.end);
  int position = a.kv_lens[query.token] - 1, first_masked = end;
  if (a.seen) {
    const KeyMask seen = a.mask(query.token);
    position = seen.position, first_masked = std::min(seen.first, end);
    hide(0, int64_t{seen.begin} - first_key);
    for (int key = std::max(first_key, first_masked); key < end; ++key) {
      const bool is_seen =
          seen.sees(key) &&
          (!a.sparsity.block_size || a.sparsity.sees(query.head, position, seen.position_of(key)));
      if (!is_seen) scores[(key - first_key) * stride] = -kInfinity;
    }
  }
  if (const int size = a.sparsity.block_size) {
    for (int64_t key = first_key / size * size; key < first_masked; key += size) {
      if (!a.sparsity.sees(query.head, position, key)) {
        hide(key - first_key, std::min<int64_t>(key + size, first_masked) - first_key);
      }
    }
  }
}

}  // namespace
}  // namespace kvext::cpu
