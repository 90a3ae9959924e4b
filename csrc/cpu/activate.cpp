// out = f(x) * up in float32, or just f(x) for an activation that has no gate.
//   out, x, up  [n_tokens, n_heads, width]
// Bound by memory.
#include "cpu/simd/simd.h"

namespace kvext::cpu {
namespace {

constexpr int kItemWidth = 1024;

Vec gelu(Vec x) { return times_sigmoid(x, 1.5957691216f * (x + 0.044715f * x * x * x)); }

Vec activated(const Activate& a, Vec x, Vec up) {
  const Vec limit = splat(a.limit);
  switch (a.kind) {
    case Activation::kGatedSilu:
      return times_sigmoid(x, x) * up;
    case Activation::kGeluTanh:
      return gelu(x);
    case Activation::kGatedGelu:
      return gelu(x) * up;
    case Activation::kGatedSigmoid:
      return times_sigmoid(up, x);
    case Activation::kProduct:
      return x * up;
    case Activation::kGegelu:
      break;
  }
  x = min(x, limit);
  return times_sigmoid(x, 1.702f * x) * (min(max(up, -limit), limit) + 1.0f);
}

void activate(const Activate& a, int64_t token, int head, int begin) {
  const float *x = a.x.at<float>(token, head), *ups = a.up.at<float>(token, head);
  float* out = a.out.at<float>(token, head);
  for (int i = begin; i < std::min(a.width, begin + kItemWidth); i += kLanes) {
    const int n = a.width - i;
    const Vec up = a.kind == Activation::kGeluTanh ? Vec{} : load(ups + i, n);
    store(out + i, activated(a, load(x + i, n), up), n);
  }
}

}  // namespace

template <>
void add_vector_stages<kInstructionSet>(Program& program, const Activate& a) {
  const int64_t per_head = ceil_div(a.width, kItemWidth);
  const int64_t item_bytes = 3 * std::min(kItemWidth, a.width) * sizeof(float);
  program.add_items(a.n_tokens * per_head * a.n_heads, item_bytes, [=](int64_t item) {
    const int64_t head = item / per_head;
    activate(a, head / a.n_heads, head % a.n_heads, item % per_head * kItemWidth);
  });
}

}  // namespace kvext::cpu
