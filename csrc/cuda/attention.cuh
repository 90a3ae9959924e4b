// What the two attention kernels share: how the work is split, and what a split leaves to merge.
#pragma once

#include "cuda/device.cuh"

namespace kvext::cuda {

constexpr int kSplitKeys = 256;
constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// [n_tokens, n_heads, n_splits] softmaxes in progress.
struct States {
  float* data;
  int n_splits, head_dim;

  // The weighted values, then the top score and the total weight.
  __device__ float* at(int64_t query, int split) const {
    return data + (query * n_splits + split) * (head_dim + 2);
  }
};

// A block's work: up to kSplitKeys keys of one KV head, for up to kQueries of its queries.
template <int kQueries>
struct Split {
  static int64_t count(const Attention& a, const States& states) {
    return ceil_div(a.group(), kQueries) * a.pool.n_kv_heads * states.n_splits * a.n_tokens;
  }

  // Blocks that read the same keys are neighbours, so all but one find them in L2.
  __device__ Split(const Attention& a, const States& states) {
    const int group = a.group(), n_parts = ceil_div(group, kQueries), n_kv = a.pool.n_kv_heads;
    const int part = blockIdx.x % n_parts;
    kv_head = blockIdx.x / n_parts % n_kv;
    index = blockIdx.x / n_parts / n_kv % states.n_splits;
    token = blockIdx.x / n_parts / n_kv / states.n_splits;
    span = a.span(token);
    n_keys = min(kSplitKeys, span.end - span.begin - index * kSplitKeys);
    first_head = kv_head * group + part * kQueries;
    n_queries = min(kQueries, group - part * kQueries);
  }

  __device__ int position(int key) const { return span.begin + index * kSplitKeys + key; }

  __device__ float* state(const Attention& a, const States& states, int query) const {
    return states.at(int64_t{token} * a.n_heads + first_head + query, index);
  }

  KeySpan span;
  int token, kv_head, index, first_head, n_queries;
  int n_keys;  // not positive if the row ends before this split
};

// Where each key of a split is, in bytes from the start of K and of V. Negative if it is past the
// split's end or its page is outside the pool.
struct KeyOffsets {
  int64_t k[kSplitKeys], v[kSplitKeys];

  // The whole block calls this, and then needs a barrier.
  template <int kQueries>
  __device__ void locate(const Pool& pool, const Split<kQueries>& split) {
    for (int key = threadIdx.x; key < kSplitKeys; key += kThreads) {
      const int position = key < split.n_keys ? split.position(key) : 0;
      const int page = key < split.n_keys ? split.span.pages[position / pool.page_size] : -1;
      const bool exists = pool.has_page(page);
      const int offset = position % pool.page_size;
      k[key] = exists ? pool.k.byte_offset(page, split.kv_head, offset) : -1;
      v[key] = exists ? pool.v.byte_offset(page, split.kv_head, offset) : -1;
    }
  }
};

void launch_plain_splits(const Stream&, const Attention&, const States&);
// Returns false, having launched nothing, unless it has a kernel for these types and this size.
bool launch_tensor_core_splits(const Stream&, const Attention&, const States&);

}  // namespace kvext::cuda
