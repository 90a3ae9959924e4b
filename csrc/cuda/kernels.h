// The CUDA kernels, as the host sees them. Each adds its launches to a plan.
#pragma once

#include "../kernels.h"
#include "cuda/plan.h"

namespace kvext::cuda {

// A norm of up to this many tokens is done by the last block of the linear kernel before it. That
// block takes the tokens one by one, so for more of them a separate launch is faster.
constexpr int kMostFusedTokens = 2;

// A Linear, together with the neighbouring kernels that are fused into its launches.
struct FusedLinear : Linear {
  // If this has a weight, it is the norm that writes x. It is fused into the launch that converts
  // x.
  Norm input_norm{};

  bool activates = false;  // whether `activate` is applied to the result
  Activate activate{};

  float* residual = nullptr;  // [n_tokens, n_outputs], to which the result is added; or null
  // If there is a counter, the block that finishes last applies `norm` to the residual stream. The
  // counter is 0 between launches.
  unsigned* n_finished = nullptr;
  Norm norm{};
};

// Returns whether x must pass through a launch that converts it, before it can be multiplied.
bool converts_inputs(const Linear&, FastPaths);

// A RopeAppend, after the norms of q's and k's heads if those have weights.
struct FusedRopeAppend : RopeAppend {
  Norm q_norm{}, k_norm{};
};

// The sampling parameters of one row. kvext/ops/native.py has the same fields.
struct Rule {
  double uniform;  // from 0 up to 1, for a draw
  double top_p;    // 1: off
  uint64_t seed;   // for the noise of a sampled ranking
  float penalty, temperature, min_p;
  float offset;                        // added to a ranking's log-probabilities
  int32_t allowed, penalised, banned;  // each an index into the masks, or negative
  int32_t top_k;                       // 0: off
  int32_t samples;                     // 0: greedy
  int32_t n_ranked;                    // 0: choose one token
};

// A token in the results. `key` is its value plus any sampling noise, and decides its rank.
struct Ranked {
  int32_t id;  // negative: there were fewer tokens than places
  float value, key;
};

// Samples a token from each row of logits, or ranks its best tokens.
struct Choose {
  float* logits;  // [n_rows, vocab_size], overwritten
  const Rule* rules;
  const uint32_t* masks;  // [n_masks, ceil(vocab_size / 32)], a bit for each id
  Ranked* results;        // [n_rows, 1 + most_ranked]
  int n_rows, vocab_size, n_masks, most_ranked;
};

void add_launches(Plan&, const Append&);
void add_launches(Plan&, const FusedRopeAppend&);
void add_launches(Plan&, const Compact&);
void add_launches(Plan&, const Attention&);
void add_launches(Plan&, const Norm&);
void add_launches(Plan&, const Activate&);
void add_launches(Plan&, const FusedLinear&);
void add_launches(Plan&, const LookUp&);
void add_launches(Plan&, const Choose&);
void add_launches(Plan&, const Route&);
void add_launches(Plan&, const Mix&);
void add_launches(Plan&, const Convolve&);
void add_launches(Plan&, const DeltaRule&);

}  // namespace kvext::cuda
