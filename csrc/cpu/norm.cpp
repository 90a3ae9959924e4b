// RMSNorm, or LayerNorm if `centered`, over the last axis of float32 x. With a residual stream,
// x is first added to it and the sum is normalised. `out` may be x.
// Bound by memory; the passes after the first find the vector in L1.
#include <cmath>

#include "cpu/prefetch.h"
#include "cpu/simd/simd.h"

namespace kvext::cpu {
namespace {

void normalise(const Norm& a, int64_t item) {
  const int64_t token = item / a.n_heads, head = item % a.n_heads;
  const int n = a.width;
  const float* x = a.x.at<float>(token, head);
  if (item == 0 && a.weight) prefetch<Cache::kL1>(a.weight, n * sizeof(float));
  if (a.residual) {
    float* stream = a.residual + item * n;
    const float scale = a.residual_scale;
    for (int i = 0; i < n; ++i) stream[i] = (stream[i] + x[i]) * scale;
    x = stream;
  }
  float* out = a.out.at<float>(token, head);
  if (!a.weight) return convert(out, x, n);
  Vec total{}, squares{};
  for (int i = 0; a.centered && i < n; i += kLanes) total += load(x + i, n - i);
  const float mean = sum(total) / n;
  int i = 0;
  for (; i + kLanes <= n; i += kLanes)
    squares = fma(load(x + i) - mean, load(x + i) - mean, squares);
  float variance = sum(squares);
  for (; i < n; ++i) variance += (x[i] - mean) * (x[i] - mean);
  const float scale = 1 / std::sqrt(variance / n + a.eps);

  for (i = 0; i < n; i += kLanes) {
    const Vec bias = a.bias ? load(a.bias + i, n - i) : Vec{};
    const Vec unit = (load(x + i, n - i) - mean) * scale;
    store(out + i, fma(unit, load(a.weight + i, n - i), bias), n - i);
  }
}

}  // namespace

template <>
void add_vector_stages<kInstructionSet>(Program& program, const Norm& a) {
  program.add_items(int64_t{a.n_tokens} * a.n_heads, a.width * sizeof(float),
                    [a](int64_t item) { normalise(a, item); });
}

}  // namespace kvext::cpu
