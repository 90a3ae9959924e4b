// out = x W^T + bias for a few tokens, without tensor cores: for any type, size and alignment.
//   x  [n_tokens, n_inputs]; dense weights are of its type
// Bound by memory for dense weights and a token or two, and by arithmetic beyond.
#include "cuda/linear.cuh"

namespace kvext::cuda {
namespace {

constexpr int kTokens = 8;

template <class T, bool kIsDense>
__global__ void __launch_bounds__(kMostLinearThreads)
    multiply_plainly(FusedLinear l, PanelMoments* moments) {
  const Tile<kTokens> tile(l);
  const int lane = threadIdx.x % kWarpSize, place = lane / 4 * kPieceOutputs;
  float sums[kTokens][kPieceOutputs] = {};
  with_reader<T, kIsDense>(
      l, tile.n_skipped(l), tile.panel, tile.output(l, place), [&](const auto& reader) {
        constexpr int kRun = std::decay_t<decltype(reader)>::kInFlight;
        constexpr int kInFlight = kIsDense ? kRun : kRun / 2;
        const auto multiply = [&](int block, const auto& piece) {
          const int first = first_input(block), n = l.n_inputs - first;
          const bool is_scaled = !kIsDense && l.input_scales;
          const auto scales =
              is_scaled ? Eight<float>::load(l.input_scales + first, n) : Eight<float>{};
          float weights[kPieceOutputs][8];
#pragma unroll
          for (int o = 0; o < kPieceOutputs; ++o) {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
              weights[o][i] =
                  reader.weight(piece, o, i) * reader.scale(piece, o) * (is_scaled ? scales[i] : 1);
            }
          }
#pragma unroll
          for (int t = 0; t < kTokens; ++t) {
            if (t >= tile.n_tokens) break;
            const auto x = Eight<T>::load(l.x.at<T>(tile.first_x(l) + t) + first, n);
#pragma unroll
            for (int o = 0; o < kPieceOutputs; ++o) {
#pragma unroll
              for (int i = 0; i < 8; ++i) sums[t][o] += weights[o][i] * x[i];
            }
          }
        };
        stream_blocks<kRun, kInFlight>(l, [&](int block) { return reader.load(block); }, multiply);
      });
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    if (t >= tile.n_tokens) break;
    // The four lanes of a piece's outputs trade halves, until each has the whole of one sum.
    const float (&own)[kPieceOutputs] = sums[t];
    const auto trade = [&](float low, float high, int bit) {
      return (lane & bit ? high : low) + __shfl_xor_sync(kWholeWarp, lane & bit ? low : high, bit);
    };
    const float even = trade(own[0], own[2], 2), odd = trade(own[1], own[3], 2);
    tile.sums(threadIdx.x / kWarpSize, t)[lane] = trade(even, odd, 1);
  }
  finish<T>(l, tile, moments);
}

}  // namespace

int64_t workspace_bytes(const FusedLinear& l) {
  return l.then == Then::kNorm ? sizeof(PanelMoments) * l.n_tokens * l.n_panels() : 0;
}

void add_launches(Plan& plan, const FusedLinear& l) {
  if (plan.fast.linear && add_tensor_core_linear(plan, l)) return;
  with_type(l.x.dtype, [&](auto t) {
    using T = decltype(t);
    add_launch(plan, Tile<kTokens>::grid(l),
               l.dense ? multiply_plainly<T, true> : multiply_plainly<T, false>, l,
               static_cast<PanelMoments*>(plan.workspace));
  });
}

}  // namespace kvext::cuda
