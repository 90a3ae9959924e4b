// What the two attention kernels share: how the work is split, and what a split leaves to merge.
#pragma once

#include "cuda/device.cuh"

namespace kvext::cuda {

constexpr int kChunkKeys = 256;  // a block finds where this many keys are, then reads them

// A short row takes short splits, so that enough blocks share it. A long one takes long splits, so
// that few are left to merge. Nothing but its own length counts, so its batch cannot change its
// sums.
KVEXT_BOTH inline int split_size(int64_t n_keys) {
  int size = 64;
  while (int64_t{size} * size < 8 * n_keys) size *= 2;
  return size;
}

// [n_tokens, n_heads, n_splits] softmaxes in progress.
struct States {
  float* data;
  int n_splits, head_dim;

  // The weighted values, then the top score and the total weight.
  __device__ float* at(int64_t query, int split) const {
    return data + (query * n_splits + split) * (head_dim + 2);
  }
};

// A block's work: one split of one KV head's keys, for up to kQueries of its queries.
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
    const int size = split_size(span.end - span.begin);
    n_keys = min(int64_t{size}, span.end - span.begin - int64_t{index} * size);
    begin = n_keys > 0 ? span.begin + index * size : 0;
    first_head = kv_head * group + part * kQueries;
    n_queries = min(kQueries, group - part * kQueries);
  }

  __device__ float* state(const Attention& a, const States& states, int query) const {
    return states.at(int64_t{token} * a.n_heads + first_head + query, index);
  }

  KeySpan span;
  int token, kv_head, index, first_head, n_queries;
  int begin;   // its first key's position
  int n_keys;  // not positive if the row ends before this split
};

// Where each key of a chunk is, in bytes from the start of K and of V. Negative if it is past the
// split's end or its page is outside the pool.
struct KeyOffsets {
  int64_t k[kChunkKeys], v[kChunkKeys];

  // The whole block calls this, between two barriers.
  template <int kQueries>
  __device__ void locate(const Pool& pool, const Split<kQueries>& split, int first_key) {
    for (int key = threadIdx.x; key < kChunkKeys; key += kThreads) {
      const bool in_split = first_key + key < split.n_keys;
      const int position = in_split ? split.begin + first_key + key : 0;
      const int page = in_split ? split.span.pages[position / pool.page_size] : -1;
      const bool exists = pool.has_page(page);
      const int offset = position % pool.page_size;
      k[key] = exists ? pool.k.byte_offset(page, split.kv_head, offset) : -1;
      v[key] = exists ? pool.v.byte_offset(page, split.kv_head, offset) : -1;
    }
  }
};

void add_plain_splits(Plan&, const Attention&, const States&);
// Returns false, having added nothing, unless it has a kernel for these types and this size.
bool add_tensor_core_splits(Plan&, const Attention&, const States&);

}  // namespace kvext::cuda
