// The MLP's activation, in float32.
//   x  [n_tokens, 2 * width], gates first; or [n_tokens, width] if the activation has no gate
// Bound by memory.
#include "cpu/simd/simd.h"

namespace kvext::cpu {
namespace {

constexpr int kItemWidth = 1024;

Vec times_sigmoid(Vec x, Vec of) { return x / (1.0f + exp2(min(of * -kLog2E, splat(126)))); }

void activate(const Activate& a, int64_t token, int begin) {
  const float* x = a.x.at<float>(token);
  for (int i = begin; i < std::min(a.width, begin + kItemWidth); i += kLanes) {
    const int n = a.width - i;
    Vec y = load(x + i, n);
    if (a.kind == Activation::kGatedSilu) {
      y = times_sigmoid(y, y) * load(x + a.width + i, n);
    } else if (a.kind == Activation::kGeluTanh) {
      y = times_sigmoid(y, 1.5957691216f * (y + 0.044715f * y * y * y));
    } else {
      const Vec limit = splat(a.limit), up = min(max(load(x + a.width + i, n), -limit), limit);
      y = min(y, limit);
      y = times_sigmoid(y, 1.702f * y) * (up + 1.0f);
    }
    store(a.out.at<float>(token) + i, y, n);
  }
}

}  // namespace

template <>
void add_vector_stages<kInstructionSet>(Program& program, const Activate& a) {
  const int64_t per_token = ceil_div(a.width, kItemWidth);
  program.add_items(a.n_tokens * per_token, 3 * kItemWidth * sizeof(float), [=](int64_t item) {
    activate(a, item / per_token, item % per_token * kItemWidth);
  });
}

}  // namespace kvext::cpu
