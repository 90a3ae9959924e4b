// What the two attention kernels share: the list of splits, and the softmax states that they write.
#pragma once

#include "cuda/device.cuh"

namespace kvext::cuda {

constexpr int kPiece = kWarpSize * 8;  // the most of a head that one block sums
constexpr int kPlainQueries = 4,
              kTensorCoreQueries = 16;  // the queries that each kernel takes at once

// Returns the log2 of the number of keys in each of a row's splits. A short row gets short splits,
// so that enough blocks work on it. A long row gets long splits, so that few have to be merged.
// This depends only on the row's own length, so the rest of the batch cannot change its sums.
KVEXT_BOTH inline int split_shift(int64_t n_keys) {
  int shift = 7;
  while (int64_t{1} << 2 * shift < 8 * n_keys) ++shift;
  return shift;
}

KVEXT_BOTH inline int count_splits(int64_t n_keys) {
  const int shift = split_shift(n_keys);
  return (n_keys + (int64_t{1} << shift) - 1) >> shift;
}

// A range of one row's keys. Neighbouring tokens whose splits have the same keys in the same pages
// share one Split, and so read those keys once.
struct alignas(16) Split {
  int token, index;  // the first token, and which of its splits this is
  int row, begin, n_keys;
  int n_tokens;
  uint64_t distances;  // four bits for each token: how far it lies after the first
};

// The splits that a step's rows really have, in any order.
struct alignas(Split) SplitList {
  __device__ Split* splits() { return reinterpret_cast<Split*>(this + 1); }

  int count;
};

// The softmax state of each split of each query: [n_tokens, n_heads, n_splits, head_dim + 2].
struct States {
  float* data;
  int n_splits, head_dim;

  // A state is the weighted values, followed by the top score and the total weight.
  __device__ float* at(int64_t query, int split) const {
    return data + (query * n_splits + split) * (head_dim + 2);
  }
};

// An Attention as the two kernels take it. There is a task for each split, each KV head, and each
// part of that head's query group. A fixed number of blocks loop over the tasks.
struct SplitAttention : Attention {
  SplitList* list = nullptr;
  States states{};
  int64_t most_tasks = 0;  // if every row were as long as the table allows
  Divisor page_size{}, group_size{}, parts_of_group{}, parts_of_split{};
  Divisor sparse_block{}, sparse_stride{};

  __device__ int n_tasks() const { return list->count * parts_of_split.value(); }
  __device__ float capped(float score) const {
    return score_cap * tanhf(__fdividef(score, score_cap));
  }
};

// Where a key lies in the pool.
struct Slot {
  int page, offset;
  bool exists;  // false past the split's end, and in a page that is outside the pool
};

// One split of one KV head's keys, for up to kQueries of its queries.
template <int kQueries>
struct Task {
  // Tasks that read the same keys are neighbours, so all but one find them in L2.
  __device__ Task(const SplitAttention& a, int index)
      : split(a.list->splits()[a.parts_of_split.quotient(index)]),
        pages(a.page_table + split.row * a.table_stride) {
    const int part = a.parts_of_split.remainder(index), group = a.group_size.value();
    const int n_before = a.parts_of_group.remainder(part) * kQueries;
    kv_head = a.parts_of_group.quotient(part);
    first_head = kv_head * group + n_before;
    n_queries = split.n_tokens * min(kQueries, group - n_before);
  }

  __device__ int token_of(const SplitAttention& a, int query) const {
    return split.token + int(split.distances >> a.group_size.quotient(query) * 4 & 15);
  }

  __device__ int head_of(const SplitAttention& a, int query) const {
    return first_head + a.group_size.remainder(query);
  }

  __device__ float* state(const SplitAttention& a, int query) const {
    return a.states.at(int64_t{token_of(a, query)} * a.n_heads + head_of(a, query), split.index);
  }

  // `key` is counted from the split's start.
  __device__ Slot slot(const SplitAttention& a, int key) const {
    const int position = split.begin + min(key, split.n_keys - 1);
    const int page = pages[a.page_size.quotient(position)];
    return {page, a.page_size.remainder(position), key < split.n_keys && a.pool.has_page(page)};
  }

  Split split;
  const int32_t* pages;
  int kv_head, first_head, n_queries;
};

// BlockSparsity's rule for one query, with its divisions done before the loop over the keys.
class SparseQuery {
 public:
  // `n_hidden` is how many of the keys before the query its mask hides.
  __device__ SparseQuery(const SplitAttention& a, int token, int head, int n_hidden = 0) {
    if (!a.sparsity.block_size) return;
    const int position = a.kv_lens[token] - 1 - n_hidden;
    first_local_ = a.sparse_block.quotient(position) - a.sparsity.local_blocks + 1;
    // The head step is already under the stride. Adding it repeatedly cannot overflow, whereas
    // multiplying it could.
    int64_t shift = 0;
#pragma unroll 1
    for (int i = 0; i < head; ++i) {
      shift += a.sparsity.head_step;
      if (shift >= a.sparsity.stride) shift -= a.sparsity.stride;
    }
    strided_ = a.sparsity.stride - 1 - shift;
  }

  __device__ bool sees(const SplitAttention& a, int position) const {
    const int block = a.sparse_block.quotient(position);
    return block >= first_local_ || a.sparse_stride.remainder(block) == strided_;
  }

 private:
  int first_local_ = 0;  // It sees every block from this one on.
  int strided_ = 0;      // It also sees the blocks that leave this remainder of the stride.
};

bool fits_tensor_cores(const Attention&);
void add_tensor_core_splits(Plan&, const SplitAttention&);
void add_plain_splits(Plan&, const SplitAttention&);

}  // namespace kvext::cuda
