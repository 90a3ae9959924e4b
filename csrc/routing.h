// Which experts a token goes to, and with what weights, on both devices.
#pragma once

#include <cmath>
#include <cstring>

#include "kernels.h"

namespace kvext {

// Orders scores as numbers, and equal ones by their index. NaN has a place too, so the experts
// that are chosen always exist.
KVEXT_DEVICE inline uint64_t rank_of(const float* scores, int index) {
  uint32_t bits;
  memcpy(&bits, scores + index, sizeof bits);
  return uint64_t{bits >> 31 ? ~bits : bits | 1u << 31} << 32 | ~uint32_t(index);
}

// `Team` is the threads that share the token: this one's `first` expert, their `kSize`, and
// their `largest` and `sum`.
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
  for (int turn = 0; turn < r.n_chosen; ++turn) {
    uint64_t next = 0;
    for (int i = team.first; i < r.n_experts; i += team.kSize) {
      const uint64_t rank = rank_of(scores, i);
      if (rank < last && rank > next) next = rank;
    }
    last = team.largest(next);
    const int expert = ~uint32_t(last);
    const float score = scores[expert];
    if (turn == 0) best = score;
    float weight = expf(score - best);
    total += weight;
    if (r.kind == Routing::kSparseMixer) {
      // Phi-3.5-MoE's weight is the expert's softmax among those left that nearly tie with it.
      weight = 1 / softmax_total(score, [&](int i) {
                 const float gap = (score - scores[i]) / fmaxf(fabsf(scores[i]), score);
                 return rank_of(scores, i) <= last && !(gap > 2 * r.jitter);
               });
    }
    if (team.first == 0) r.experts[token * r.n_chosen + turn] = expert, weights[turn] = weight;
  }
  if (r.kind == Routing::kSparseMixer) return;
  if (r.kind == Routing::kSoftmax) total = softmax_total(best, [](int) { return true; });
  for (int turn = 0; team.first == 0 && turn < r.n_chosen; ++turn) weights[turn] /= total;
}

}  // namespace kvext
