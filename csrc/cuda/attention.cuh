// What the two attention kernels share: how the work is split, and what a split leaves to merge.
#pragma once

#include "cuda/device.cuh"

namespace kvext::cuda {

constexpr int kChunkKeys = 256;        // a block finds where this many keys are, then reads them
constexpr int kPiece = kWarpSize * 8;  // the most of a head that one block sums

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

// A block's work: one split of one KV head's keys, for up to kQueries of its queries. Where several
// tokens' query groups fit, neighbouring tokens whose splits lie in the same pages go together: the
// first one's block reads the split for them all, and the others' blocks do nothing.
template <int kQueries>
struct Split {
  static int64_t count(const Attention& a, const States& states) {
    return ceil_div(a.group(), kQueries) * a.pool.n_kv_heads * states.n_splits * a.n_tokens;
  }

  // Blocks that read the same keys are neighbours, so all but one find them in L2.
  __device__ Split(const Attention& a, const States& states, unsigned block) {
    const int group = a.group(), n_parts = ceil_div(group, kQueries), n_kv = a.pool.n_kv_heads;
    const int part = block % n_parts;
    kv_head = block / n_parts % n_kv;
    index = block / n_parts / n_kv % states.n_splits;
    token = block / n_parts / n_kv / states.n_splits;
    span = a.span(token);
    place(span, begin, n_keys);
    first_head = kv_head * group + part * kQueries;
    n_heads = n_queries = min(kQueries, group - part * kQueries);
    const int n_together = a.sparsity.block_size ? 1 : kQueries / group;
    if (n_together < 2 || a.n_tokens < 2 || n_keys <= 0) return;

    const int first = token - token % n_together;
    const unsigned alike = alike_among(a, first, n_together);
    if (alike & ((1u << (token - first)) - 1)) n_keys = 0;
    n_queries = 0;
    for (int i = n_together - 1; first + i >= token; --i) {
      if (alike >> i & 1) distances = distances << 4 | (first + i - token), n_queries += group;
    }
  }

  __device__ int token_of(int query) const {
    return token + int(distances >> query / n_heads * 4 & 15);
  }

  __device__ int head_of(int query) const { return first_head + query % n_heads; }

  __device__ float* state(const Attention& a, const States& states, int query) const {
    return states.at(int64_t{token_of(query)} * a.n_heads + head_of(query), index);
  }

  // This block's split of that span.
  __device__ void place(KeySpan of, int& first_key, int& count) const {
    const int size = split_size(of.end - of.begin);
    count = min(int64_t{size}, of.end - of.begin - int64_t{index} * size);
    first_key = count > 0 ? of.begin + index * size : 0;
  }

  // A bit for each of `count` tokens from `first` on whose split has the same keys in the same
  // pages. Every warp finds it for itself, with a few lanes for each token.
  __device__ unsigned alike_among(const Attention& a, int first, int count) const {
    const int lane = threadIdx.x % kWarpSize, other = first + lane % count;
    const KeySpan theirs = other < a.n_tokens ? a.span(other) : KeySpan{nullptr, 0, 0};
    int their_begin, their_count;
    place(theirs, their_begin, their_count);
    unsigned differs = their_begin != begin || their_count != n_keys;
    const int last = differs ? -1 : (begin + n_keys - 1) / a.pool.page_size;
#pragma unroll 4
    for (int i = begin / a.pool.page_size + lane / count; i <= last; i += kWarpSize / count) {
      differs |= theirs.pages[i] != span.pages[i];
    }
    differs <<= lane % count;
    for (int step = kWarpSize / 2; step > 0; step /= 2) {
      differs |= __shfl_xor_sync(kWholeWarp, differs, step);
    }
    return ~differs;
  }

  KeySpan span;
  uint64_t distances = 0;  // four bits for each of its tokens: how far it lies after `token`
  int token, kv_head, index, first_head, n_heads, n_queries;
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
