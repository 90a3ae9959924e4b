// Copies rows of a matrix, widened and scaled. That serves as an embedding look-up, and also
// dequantises weights for cuBLAS.
//   ids  [n_ids]; the row of `out` for an id outside the matrix is left as it is
// Bound by memory. A warp takes eight ids by 64 inputs, and each lane eight inputs at a time. When
// the ids are consecutive, its reads of quantised blocks fill whole 32-byte sectors, as its writes
// do.
#include "cuda/weights.cuh"

namespace kvext::cuda {
namespace {

constexpr int kWarpIds = 8, kWarpBlocks = 2;

// `read_dense` and `read_blocks` each fill in this lane's eight weights for each of the warp's
// blocks.
template <class T>
__device__ void read_dense(const LookUp& l, int id, int first, float (&to)[kWarpBlocks][8]) {
  const T* row = static_cast<const T*>(l.dense) + int64_t{id} * l.padded_inputs();
#pragma unroll
  for (int b = 0; b < kWarpBlocks; ++b) {
    const int input = first + b * kBlockInputs;
    const auto weights = input < l.n_inputs ? Eight<T>::load(row + input) : Eight<T>{};
#pragma unroll
    for (int i = 0; i < 8; ++i) to[b][i] = weights[i];
  }
}

__device__ float scale_at(const char* row, Dtype type, int lane) {
  if (type == Dtype::kFloat32) return reinterpret_cast<const float*>(row)[lane];
  if (type == Dtype::kFloat16) return widen(reinterpret_cast<const __half*>(row)[lane]);
  return widen(reinterpret_cast<const __nv_bfloat16*>(row)[lane]);
}

template <class C>
__device__ void read_blocks(const LookUp& l, const Blocks& blocks, int id, int first,
                            float (&to)[kWarpBlocks][8]) {
  const char* records = l.records_of(id / kPanelWidth);
  const int lane = id % kPanelWidth, half = first % kBlockInputs / 16;
#pragma unroll
  for (int b = 0; b < kWarpBlocks; ++b) {
    const int block = min(first / kBlockInputs + b, l.n_blocks() - 1);
    const auto* words = reinterpret_cast<const unsigned*>(records + blocks.words(block)) + lane;
    const float scale = scale_at(records + blocks.scales(block, half), blocks.scale_type, lane);
    const float offset =
        blocks.offsets_at ? scale_at(records + blocks.offsets(block, half), Dtype::kFloat16, lane)
                          : 0;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const unsigned codes = C::pair([&](int row) { return words[row * kPanelWidth]; },
                                     first % kBlockInputs / 8 * 4 + pair);
      to[b][pair] = (code_value<C>(codes & 0xffff) - offset) * scale;
      to[b][pair + 4] = (code_value<C>(codes >> 16) - offset) * scale;
    }
  }
}

template <class T>
__global__ void look_up(LookUp l) {
  const int lane = threadIdx.x % kWarpSize,
            n_parts = ceil_div(l.n_inputs, kWarpBlocks * kBlockInputs);
  const int64_t warp = thread_index() / kWarpSize, index = warp / n_parts * kWarpIds + lane / 4;
  const int first = warp % n_parts * kWarpBlocks * kBlockInputs + lane % 4 * 8;
  const int id = index < l.n_ids ? l.ids[index] : -1;
  if (id < 0 || id >= l.n_outputs) return;

  float weights[kWarpBlocks][8];
  if (!l.dense) {
    const Blocks blocks = l.blocks_of(id / kPanelWidth);
    blocks.with_codes(
        [&](auto codes) { read_blocks<decltype(codes)>(l, blocks, id, first, weights); });
  } else if (l.dtype == Dtype::kFloat32) {
    read_dense<float>(l, id, first, weights);
  } else if (l.dtype == Dtype::kFloat16) {
    read_dense<__half>(l, id, first, weights);
  } else {
    read_dense<__nv_bfloat16>(l, id, first, weights);
  }
#pragma unroll
  for (int b = 0; b < kWarpBlocks; ++b) {
    const int input = first + b * kBlockInputs, n = l.n_inputs - input;
    const auto scales =
        l.input_scales ? Eight<float>::load(l.input_scales + input, n) : Eight<float>{};
#pragma unroll
    for (int i = 0; i < 8; ++i) weights[b][i] *= l.input_scales ? l.scale * scales[i] : l.scale;
    Eight<T>::store(l.out.at<T>(index) + input, n, weights[b]);
  }
}

}  // namespace

void add_launches(Plan& plan, const LookUp& l) {
  const int64_t n_warps =
      ceil_div(l.n_ids, kWarpIds) * ceil_div(l.n_inputs, kWarpBlocks * kBlockInputs);
  with_type(l.out.dtype, [&](auto t) {
    add_launch(plan, {ceil_div(n_warps, kWarps)}, look_up<decltype(t)>, l);
  });
}

}  // namespace kvext::cuda
