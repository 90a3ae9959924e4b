// out = x W^T + bias in float32, without tensor cores: for weights of any type, size and alignment.
// A block takes one panel and up to eight tokens, and its warps divide the inputs among them.
// It is bound by memory for dense weights and a token or two, and otherwise by arithmetic.
#include "cuda/linear.cuh"
#include "cuda/weights.cuh"

namespace kvext::cuda {
namespace {

constexpr int kMostThreads = 384;  // Each may then have 168 registers.

using Sums = float[kFewTokens][kPieceOutputs];

template <class Reader>
__device__ void multiply_slice(const Product& p, const Tile& tile, const Reader& reader,
                               Sums& sums) {
  const int n_warps = blockDim.x / kWarpSize;
  int block = threadIdx.x / kWarpSize;
  auto next = reader.load(block);
#pragma unroll 1
  for (; block < p.n_blocks(); block += n_warps) {
    float weights[kPieceOutputs][8];
#pragma unroll
    for (int o = 0; o < kPieceOutputs; ++o) {
#pragma unroll
      for (int i = 0; i < 8; ++i) weights[o][i] = reader.weight(next, o, i) * reader.scale(next, o);
    }
    next = reader.load(block + n_warps);
    const int first = first_input(block);
#pragma unroll
    for (int t = 0; t < kFewTokens; ++t) {
      if (t >= tile.n_tokens) break;
      const float* row = p.x.at<float>(p.x_row(p.token(tile, t)));
      const auto x = Eight<float>::load(row + first, p.n_inputs - first);
#pragma unroll
      for (int o = 0; o < kPieceOutputs; ++o) {
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[t][o] += weights[o][i] * x[i];
      }
    }
  }
}

// Blocks that read the same weights are neighbours, so all but one find them in L2.
__global__ void __launch_bounds__(kMostThreads, 1) multiply_plainly(Product p) {
  const Tile tile = p.tile(blockIdx.x % p.n_tiles);
  if (tile.n_tokens == 0) return;
  const int panel = blockIdx.x / p.n_tiles, lane = threadIdx.x % kWarpSize;
  Sums sums = {};
  with_reader(p, p.n_skipped(tile), panel, p.output(panel, lane / 4 * kPieceOutputs),
              [&](const auto& reader) { multiply_slice(p, tile, reader, sums); });
#pragma unroll
  for (int t = 0; t < kFewTokens; ++t) {
    if (t >= tile.n_tokens) break;
    // Four lanes hold partial sums of the same four outputs. They exchange halves twice, after
    // which each lane has one complete sum.
    const float (&own)[kPieceOutputs] = sums[t];
    const auto trade = [&](float low, float high, int bit) {
      return (lane & bit ? high : low) + __shfl_xor_sync(kWholeWarp, lane & bit ? low : high, bit);
    };
    const float even = trade(own[0], own[2], 2), odd = trade(own[1], own[3], 2);
    shared_memory<PanelShared>().sums(threadIdx.x / kWarpSize, t)[lane] = trade(even, odd, 1);
  }
  finish_panel(p, tile, panel);
}

}  // namespace

void add_plain_product(Plan& plan, const Product& p) {
  // With few panels, only large blocks keep enough loads in flight.
  const int most = p.n_panels() < 256 ? kMostThreads : kMostThreads / 2;
  const int n_threads = threads_for(ceil_div(p.n_blocks(), 4) * kWarpSize, most);
  const int shared_bytes = PanelShared::bytes(p, n_threads / kWarpSize);
  add_launch(plan, {int64_t{p.n_panels()} * p.n_tiles, shared_bytes, n_threads}, multiply_plainly,
             p);
}

}  // namespace kvext::cuda
