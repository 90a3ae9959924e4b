// The CUDA kernels, as the host sees them. Each adds its launches to a plan.
#pragma once

#include "../kernels.h"
#include "cuda/launches.h"

namespace kvext::cuda {

constexpr int kMostFusedTokens = 16;

// Each can be turned off, if it fails the self-check on a device.
struct FastPaths {
  bool attention, linear;  // on tensor cores
  bool fusion, graphs;
};

struct Plan {
  FastPaths fast;
  void* workspace;  // as many bytes as any kernel asked for, holding anything
  std::vector<Launch> launches;
};

// A Linear, and the kernel that reads its result, in one launch.
struct FusedLinear : Linear {
  enum class Then { kNothing, kActivate, kNorm } then = Then::kNothing;
  Activate activate{};
  Norm norm{};
  unsigned* n_finished = nullptr;  // for a norm: a counter that is 0 between launches
};

// A RopeAppend, after the norms of q's and k's heads if those have weights.
struct FusedRopeAppend : RopeAppend {
  Norm q_norm{}, k_norm{};
};

// How to choose from one row's logits. kvext/choosing/on_device.py has the same fields.
struct Rule {
  double uniform;  // from 0 up to 1, for a draw
  double top_p;    // 1: off
  uint64_t seed;   // of the noise with which a sampled ranking is made
  float penalty, temperature, min_p;
  float offset;                        // added to a ranking's log-probabilities
  int32_t allowed, penalised, banned;  // each an index into the masks, or negative
  int32_t top_k;                       // 0: off
  int32_t samples;
  int32_t n_ranked;  // 0: choose one token
};

struct Ranked {
  int32_t id;  // negative: there were fewer tokens than places
  float value, key;
};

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

int64_t workspace_bytes(const Compact&);
int64_t workspace_bytes(const Attention&);
int64_t workspace_bytes(const FusedLinear&);

template <class Kernel>
int64_t workspace_bytes(const Kernel&) {
  return 0;
}

}  // namespace kvext::cuda
