// The two kernels around a mixture's experts. Route picks each token's experts, and Mix adds up
// their weighted results. Both take little time beside the experts' own Linear kernels.
#include "cpu/simd/simd.h"
#include "routing.h"

namespace kvext::cpu {
namespace {

// The team for `route_token`: a single thread.
struct Alone {
  static constexpr int first = 0, kSize = 1;

  uint64_t largest(uint64_t x) const { return x; }
  float sum(float x) const { return x; }
};

}  // namespace

template <>
void add_vector_stages<kInstructionSet>(Program& program, const Route& r) {
  program.add_items(r.n_tokens, int64_t{r.n_experts} * r.n_chosen * sizeof(float),
                    [r](int64_t token) { route_token(r, token, Alone{}); });
}

template <>
void add_vector_stages<kInstructionSet>(Program& program, const Mix& m) {
  program.add_items(m.n_tokens, int64_t{m.n_chosen} * m.width * sizeof(float), [m](int64_t token) {
    for (int i = 0; i < m.width; i += kLanes) {
      Vec total{};
      for (int choice = 0; choice < m.n_chosen; ++choice) {
        const Vec weight = splat(m.weights[token * m.n_chosen + choice]);
        total = fma(weight, load(m.x.at<float>(token, choice) + i, m.width - i), total);
      }
      store(m.out.at<float>(token) + i, total, m.width - i);
    }
  });
}

}  // namespace kvext::cpu
