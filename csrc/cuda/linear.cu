// out = x W^T + bias. This file chooses a kernel, and adds the launches that must come before it:
// one that converts x, and with experts one that sorts the tokens into tiles. The kernels are in
// linear_mma.cu and linear_plain.cu, which give their bounds.
#include "cuda/linear.cuh"

namespace kvext::cuda {
namespace {

constexpr int kMostSortingThreads = 512;

struct SortingShared {
  int n_tiles, n_placed;
  // A counter for each expert follows this struct.
};

// A counting sort by one block, which is bound by latency. The order that it finds differs from run
// to run, but a token's result does not depend on its place in a tile.
__global__ void __launch_bounds__(kMostSortingThreads)
    sort_by_expert(Product p, Tile* tiles, int32_t* order) {
  SortingShared& shared = shared_memory<SortingShared>();
  int* counters = reinterpret_cast<int*>(&shared + 1);
  const auto each = [](int count, auto body) {
#pragma unroll 1
    for (int index = threadIdx.x; index < count; index += blockDim.x) body(index);
  };
  if (threadIdx.x == 0) shared = {};
  each(p.n_experts, [&](int expert) { counters[expert] = 0; });
  __syncthreads();
  each(p.n_tokens, [&](int token) { atomicAdd(counters + p.expert_of(token), 1); });
  __syncthreads();
  // Each expert takes a range of the order, and its counter becomes the next place in that range.
  each(p.n_experts, [&](int expert) {
    const int count = counters[expert], first = atomicAdd(&shared.n_placed, count);
    counters[expert] = first;
#pragma unroll 1
    for (int done = 0; done < count; done += p.tile_size) {
      tiles[atomicAdd(&shared.n_tiles, 1)] = {first + done, min(p.tile_size, count - done), expert};
    }
  });
  __syncthreads();
  each(p.n_tokens, [&](int token) { order[atomicAdd(counters + p.expert_of(token), 1)] = token; });
  each(p.n_tiles - shared.n_tiles, [&](int index) { tiles[shared.n_tiles + index] = {}; });
}

bool takes_tensor_cores(const Linear& l, FastPaths fast) {
  return fast.linear && !(l.dense && l.dtype == Dtype::kFloat32);
}

// Returns the type in which the kernel multiplies x.
Dtype product_type(const Linear& l, FastPaths fast) {
  if (!takes_tensor_cores(l, fast)) return Dtype::kFloat32;
  return l.dense ? l.dtype : Dtype::kFloat16;
}

void convert_inputs(Plan& plan, Product& p) {
  const Dtype type = product_type(p, plan.fast);
  ConvertedInputs c{};
  c.x = p.x;
  c.input_scales = p.input_scales;
  c.n_rows = p.n_tokens / p.x_repeats;
  c.n_inputs = p.n_inputs;
  c.n_padded = ceil_div(p.n_inputs, kMostStageInputs) * kMostStageInputs;
  c.is_for_codes = !p.dense && type == Dtype::kFloat16;
  const int64_t row_bytes = int64_t{c.n_padded} * size_of(type);
  c.out = {plan.scratch<char>(c.n_rows * row_bytes), row_bytes, 0, type};
  if (type == Dtype::kFloat16) c.units = plan.scratch<float>(c.n_rows);
  add_conversion(plan, p.input_norm, c);
  p.x = c.out;
  p.units = c.units;
}

// A tile is as large as the step, up to `most_tokens`, so that each weight is read once.
void cut_into_tiles(Plan& plan, Product& p, int most_tokens) {
  const int n_in_step = p.n_tokens / p.n_chosen;
  p.tile_size = std::min(n_in_step, most_tokens);
  p.n_tiles = ceil_div(p.n_tokens, p.tile_size);
  if (!p.experts || n_in_step == 1) return;

  // The routing is known only on the device, so the grid has room for the most tiles there can be.
  p.n_tiles = std::min(p.n_tokens, p.n_experts + p.n_tokens / p.tile_size);
  Tile* tiles = plan.scratch<Tile>(p.n_tiles);
  int32_t* order = plan.scratch<int32_t>(p.n_tokens);
  const int shared_bytes = sizeof(SortingShared) + p.n_experts * sizeof(int);
  const int n_threads = threads_for(std::max(p.n_tokens, p.n_experts), kMostSortingThreads);
  add_launch(plan, {1, shared_bytes, n_threads}, sort_by_expert, p, tiles, order);
  p.tiles = tiles;
  p.order = order;
}

}  // namespace

bool converts_inputs(const Linear& l, FastPaths fast) {
  if (l.x.dtype != product_type(l, fast) || l.input_scales) return true;
  // The tensor-core kernel finds a row of x by a 32-bit count of 16-byte pieces.
  const bool is_aligned = (reinterpret_cast<std::intptr_t>(l.x.data) | l.x.token_stride) % 16 == 0;
  const bool is_in_reach = l.x.token_stride / 16 * l.n_tokens <= UINT32_MAX;
  return takes_tensor_cores(l, fast) && !(l.dense && is_aligned && is_in_reach);
}

void add_launches(Plan& plan, const FusedLinear& l) {
  if (l.n_tokens == 0) return;
  Product p{l};
  p.repeats = Divisor(l.x_repeats);
  if (converts_inputs(l, plan.fast)) convert_inputs(plan, p);
  const bool is_fast = takes_tensor_cores(l, plan.fast);
  cut_into_tiles(plan, p, is_fast ? kManyTokens : kFewTokens);
  is_fast ? add_tensor_core_product(plan, p) : add_plain_product(plan, p);
}

}  // namespace kvext::cuda
