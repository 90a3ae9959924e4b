// The arguments of each kernel. bind/ fills and checks these, and both back ends take them.
#pragma once

#include "blocks.h"
#include "paged.h"
#include "recurrence.h"

namespace kvext {

// Copies each new token's K and V into its slot.
struct Append {
  Pool pool;
  Heads k, v;
  const int32_t* slots;
  int n_tokens;
};

// Rotates q and k, and then appends k and v.
struct RopeAppend {
  Append append;
  Heads q;
  const float* rotation;  // [n_tokens, 2, n_pairs]: cosines, then sines
  int n_heads, n_pairs;
  // Null, or one flag. It is set to 1 if the pages are float16 and a value is beyond their range.
  int32_t* overflowed = nullptr;
};

// Moves K and V between slots.
struct Compact {
  Pool pool;
  const int32_t *src_slots, *dst_slots;
  int n_moves;

  KVEXT_BOTH bool is_move(int64_t i) const {
    return pool.has_slot(src_slots[i]) && pool.has_slot(dst_slots[i]);
  }
};

// A query sees its last `local_blocks` blocks, and every `stride`-th block before them.
struct BlockSparsity {
  int block_size;  // 0: dense
  int local_blocks, stride, head_step;

  KVEXT_BOTH bool sees(int head, int query_position, int key_position) const {
    if (block_size == 0) return true;
    const int block = key_position / block_size;
    return query_position / block_size - block < local_blocks ||
           (block + int64_t{head} * head_step + 1) % stride == 0;
  }
};

// The keys [begin, end) of one row that a query attends to.
struct KeySpan {
  const int32_t* pages;  // null: the row or its length lies outside the page table
  int begin, end;
};

KVEXT_BOTH inline int count_bits(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return __builtin_popcount(word);
#endif
}

// The keys of its span that one query sees. A hidden key takes up no position, so a node of a tree
// and its ancestors stand at the positions of their depths, wherever their slots are.
struct KeyMask {
  const uint32_t* words;  // bit j is for key `first + j`; a key past the last word is hidden
  int n_words, first;
  int position = 0;  // the query's own
  int begin = 0;     // the first key in its window

  KVEXT_BOTH bool sees(int key) const {
    if (key < begin || key < first) return key >= begin;
    const unsigned bit = key - first;
    return int(bit / 32) < n_words && words[bit / 32] >> bit % 32 & 1;
  }

  // Returns the number of keys before this one that the bits do not hide.
  KVEXT_BOTH int position_of(int key) const {
    if (key <= first) return key;
    int count = first;
    for (int word = 0, left = key - first; word < n_words && left > 0; ++word, left -= 32) {
      count += count_bits(left < 32 ? words[word] & ((1u << left) - 1) : words[word]);
    }
    return count;
  }

  // Returns the first key whose position is at least `wanted`. The key `last` is such a one.
  KVEXT_BOTH int key_at(int wanted, int last) const {
    if (wanted <= first) return wanted;
    for (int low = wanted; low < last;) {
      const int middle = low + (last - low) / 2;
      position_of(middle) < wanted ? low = middle + 1 : last = middle;
    }
    return last;
  }
};

// Attention of each query token over a range of one row's keys.
struct Attention {
  Pool pool;
  Heads q, out;
  float* lse;  // [n_tokens, n_heads], or null
  const int32_t* page_table;
  const int32_t* kv_lens;    // a token's own key is the last of these
  const int32_t* kv_ends;    // null means that no token sees past its own key
  const int32_t* kv_starts;  // null means that all start at key 0
  const int32_t* rows;       // null means that token i is in row i
  // [n_tokens, n_seen_words], or null: a bit for each key from the token's `seen_starts` on
  const uint32_t* seen;
  const int32_t* seen_starts;
  int64_t table_stride;
  int n_tokens, n_heads, n_rows, table_width, n_seen_words;
  int window;  // 0 means no sliding window
  float scale;
  float score_cap;  // unless it is 0, a scaled score s becomes score_cap * tanh(s / score_cap)
  BlockSparsity sparsity;
  const float* sinks;   // [n_heads], or null: the score of one more key, whose value is zero
  bool takes_integers;  // whether the CPU may multiply many queries in 16-bit integers

  KVEXT_BOTH int group() const { return n_heads / pool.n_kv_heads; }
  KVEXT_BOTH int64_t capacity() const { return int64_t{table_width} * pool.page_size; }

  // A masked token's span starts where the window of its first masked key does. So all the nodes of
  // a tree start at one key, and can be multiplied together. `mask` has the exact start.
  KVEXT_BOTH KeySpan span(int token) const {
    const int row = rows ? rows[token] : token;
    int length = kv_lens[token];
    const int end = kv_ends ? kv_ends[token] : length;
    if (seen && seen_starts[token] < length) {
      length = seen_starts[token] < 0 ? -1 : seen_starts[token] + 1;
    }
    if (row < 0 || row >= n_rows || length < 0 || kv_lens[token] > end || end > capacity()) {
      return {nullptr, 0, 0};
    }
    int begin = kv_starts && kv_starts[token] > 0 ? kv_starts[token] : 0;
    if (window > 0 && length - window > begin) begin = length - window;
    return {page_table + row * table_stride, begin < end ? begin : end, end};
  }

  // This is only for a token whose span has keys, in a step that has `seen`.
  KVEXT_BOTH KeyMask mask(int token) const {
    KeyMask mask{seen + int64_t{token} * n_seen_words, n_seen_words, seen_starts[token]};
    const int own = kv_lens[token] - 1;
    mask.position = mask.position_of(own);
    if (window > 0) mask.begin = mask.key_at(mask.position + 1 - window, own);
    return mask;
  }
};

// RMSNorm, or LayerNorm if `centered`. With a residual stream, x is first added to it, and the sum
// is normalised.
struct Norm {
  Heads out, x;                // on CUDA, x has no data if it has already been added to the stream
  float* residual;             // [n_tokens, n_heads, width], or null
  const float *weight, *bias;  // without a weight, `out` gets the sum, not normalised
  int n_tokens, n_heads, width;
  float eps;
  bool centered;
  float residual_scale = 1;  // multiplies the sum
};

enum class Activation { kGatedSilu, kGeluTanh, kGegelu, kGatedGelu, kGatedSigmoid, kProduct };

// An activation function. Every kind but kGeluTanh is gated: it multiplies `up` by a function of
// `x`.
struct Activate {
  Heads out, x, up;
  int n_tokens, n_heads, width;
  Activation kind;
  float limit;
};

// out [n_tokens, n_outputs] = x [n_tokens, n_inputs] W^T + bias
struct Linear : Weights {
  Heads out, x;
  const float* bias;  // [n_outputs], or null
  int n_tokens;
  bool adds = false;  // whether the result is added to `out`, instead of replacing it
  // For a mixture of experts, W is `n_experts` matrices end to end, each padded to whole panels,
  // and the bias is laid out likewise. Row t of `out` is then row t / x_repeats of x times the
  // matrix that experts[t] names.
  const int32_t* experts = nullptr;
  int n_experts = 1, x_repeats = 1;
  int n_chosen = 1;  // how many neighbouring rows of `out` are the choices of one token
  // [n_tokens], or null. With `adds`, a token whose mask is 0 is left unchanged.
  const int32_t* mask = nullptr;

  KVEXT_BOTH int n_panels() const { return (n_outputs + kPanelWidth - 1) / kPanelWidth; }
  KVEXT_BOTH int expert_of(int token) const {
    return experts && experts[token] > 0 && experts[token] < n_experts ? experts[token] : 0;
  }
};

// out [n_ids, n_inputs] = scale * W[ids]
struct LookUp : Weights {
  Heads out;
  const int32_t* ids;
  int n_ids;
  float scale;
};

enum class Routing { kSoftmax, kSoftmaxOfChosen, kSparseMixer };

// Picks each token's experts from the router's scores, and weights them.
struct Route {
  const float* scores;  // [n_tokens, n_experts]
  int32_t* experts;     // [n_tokens, n_chosen]
  float* weights;       // [n_tokens, n_chosen]
  int n_tokens, n_experts, n_chosen;
  Routing kind;
  float jitter;
};

// out [n_tokens, width] = the sum of x [n_tokens, n_chosen, width] times its weights
struct Mix {
  Heads out, x;
  const float* weights;
  int n_tokens, n_chosen, width;
};

// A causal convolution of each channel over its last kTaps inputs.
struct Convolve {
  Recurrence recurrence;  // kTaps - 1 cells of past inputs for each cell of channels, oldest first
  Heads out, x;
  const float *taps, *bias;  // [kTaps, width]; [width] or null
  int width;
  bool has_silu;
};

// The gated delta rule of a linear-attention layer.
struct DeltaRule {
  Recurrence recurrence;  // [n_heads, cells of value_dim, key_dim] cells
  Heads out, q, k, v;
  Heads beta, dt;               // [n_tokens, n_heads], before beta's sigmoid and dt's softplus
  const float *rates, *biases;  // [n_heads]; the decay is exp(-rate * softplus(dt + bias))
  int n_heads, n_key_heads, key_dim, value_dim;

  KVEXT_BOTH int n_tiles() const { return ceil_div(value_dim, kCell); }
};

}  // namespace kvext
