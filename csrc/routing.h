// Which experts a token goes to, and with what weights, on both devices.
#pragma once

#include <cmath>
#include <cstring>

#include "kernels.h"

namespace kvext {

// Returns a key that orders experts by score, with ties going to the lower index. NaN has a place
// in this order too, so the chosen experts always exist.
KVEXT_DEVICE inline uint64_t rank_of(const float* scores, int index) {
  uint32_t bits;
  memcpy(&bits, scores + index, sizeof bits);
  return uint64_t{bits >> 31 ? ~bits : bits | 1u << 31} << 32 | ~uint32_t(index);
}

// Routes one token. `Team` describes the threads that work on it together: `kSize` is their number,
// `first` is this thread's first expert, and `largest` and `sum` reduce a value across them.
template <class Team>
KVEXT_DEVICE void route_token(const Route& r, int64_t token, Team team) {
  const float* scores = r.scores + token * r.n_experts;
  float* weights = r.weights + token * r.n_chosen;
  const auto softmax_total = [&](float top, auto counts) {
    float total = 0;
    for (int i = team.first; i < r.n_experts; i += team.kSize) {
      if (counts(i)) total += expf(scores[i] - top);
    }
    return team.sum(total);
  };
  uint64_t last = ~uint64_t{0};
  float best = 0, total = 0;
  for (int choice = 0; choice < r.n_chosen; ++choice) {
    uint64_t next = 0;
    for (int i = team.first; i < r.n_experts; i += team.kSize) {
      const uint64_t rank = rank_of(scores, i);
      if (rank < last && rank > next) next = rank;
    }
    last = team.largest(next);
    const int expert = ~uint32_t(last);
    const float score = scores[expert];
    if (choice == 0) best = score;
    float weight = expf(score - best);
    total += weight;
    if (r.kind == Routing::kSparseMixer) {
      // In Phi-3.5-MoE, an expert's weight is its softmax among the remaining experts whose scores
      // nearly tie with its own.
      weight = 1 / softmax_total(score, [&](int i) {
                 const float gap = (score - scores[i]) / fmaxf(fabsf(scores[i]), score);
                 return rank_of(scores, i) <= last && !(gap > 2 * r.jitter);
               });
    }
    if (team.first == 0) r.experts[token * r.n_chosen + choice] = expert, weights[choice] = weight;
  }
  if (r.kind == Routing::kSparseMixer) return;
  if (r.kind == Routing::kSoftmax) total = softmax_total(best, [](int) { return true; });
  for (int choice = 0; team.first == 0 && choice < r.n_chosen; ++choice) weights[choice] /= total;
}

}  // namespace kvext
