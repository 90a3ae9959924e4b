// out = x W^T + bias on tensor cores, for 16-bit or quantised weights. Bound by memory.
//
// A panel's weights are the 16 rows of two products, and each group of eight tokens is their
// columns. Codes go in as the whole numbers that they are, and their scale is applied to the sums
// in float32. Weights and x pass through a ring of stages in shared memory: while one stage is
// multiplied, the copies into all the others are in flight.
//
// There are two shapes of block, which give the same bits:
// - For up to 8 tokens, the warps take the slices of one panel, and add them up in shared memory.
// - For more, x would take more bandwidth than the weights. So four warps take the same slice of
//   four panels, a strip, and share one copy of x. A second launch adds up the slices.
#include "cuda/weight_streams.cuh"

namespace kvext::cuda {
namespace {

constexpr int kColumns = 8;         // of one product
constexpr int kStripPanels = 4;     // in a block for many tokens
constexpr int kMostSlices = 8;      // which is also the most warps in a block for few tokens
constexpr int kWarpsWanted = 1024;  // This many keep enough loads in flight for an H100.
constexpr int kMostDepth = 4;
constexpr int kFewBlocks = 2,
              kManyBlocks = 3;  // This many of the largest size fit in an SM's registers.

struct Schedule {
  int n_stages, n_slices, slice_stages;
  Divisor tiles, slices;      // These divide by the counts of tiles and of slices.
  int depth;                  // how many stages the ring has
  int weight_bytes, x_bytes;  // in a stage: of one warp's weights, and of one copy of x
  int ring_stage_bytes;       // of the whole block
  // [n_slices, n_tokens, n_panels, kPanelWidth]; or null if a block finishes its own sums.
  float* partial_sums;
};

// Lane l has the sums of the four outputs from 4 (l / 4) on, for tokens 2 (l % 4) and the next in
// each group. They are [group][output / 2][output % 2 * 2 + token], as the products leave them.
template <int kGroups>
using Sums = float[kGroups][2][4];

// The rows of x that a team of kTeam threads copies into each stage. For odd tokens, neighbouring
// blocks are swapped in pairs, so that the eight lanes that read together use different banks.
template <int kGroups, int kTeam, int kBlocks>
class InputStream {
 public:
  __device__ InputStream(const Product& p, const Tile& tile) : n_tokens_(tile.n_tokens) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = p.x_row(p.token(tile, min(token(pass), n_tokens_ - 1)));
      rows_[pass] = row * unsigned(p.x.token_stride / kCopyBytes);
    }
  }

  template <bool kIsPadded>
  __device__ void fetch(const Product& p, char* stage, int index) const {
    const int piece = threadIdx.x % kLanes, at = index * kTokenBytes + piece * kCopyBytes;
    const uint4* pieces = reinterpret_cast<const uint4*>(p.x.data + unsigned(at));
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (token(pass) >= n_tokens_) continue;
      char* to = stage + offset(token(0), piece) + pass * kPassTokens * kTokenBytes;
      const char* from = reinterpret_cast<const char*>(pieces + rows_[pass]);
      if constexpr (kIsPadded) {
#pragma unroll
        for (int run = 0; run < kTokenBytes; run += kRunBytes) {
          copy_async(to + run, from + run, true);
        }
      } else {
        static_assert(kTokenBytes == kRunBytes);
        copy_first_async(to, from, min(max(2 * p.n_inputs - at, 0), kCopyBytes));
      }
    }
  }

  // A column past the tile's last token may read garbage. No other column depends on it.
  __device__ uint4 read(const char* stage, int block, int group) const {
    const int lane = threadIdx.x % kWarpSize;
    const int column = kGroups == 1 ? min(lane / 4, n_tokens_ - 1) : lane / 4;
    const int at = offset(column, block * 4 + lane % 4) + group * kColumns * kTokenBytes;
    return *reinterpret_cast<const uint4*>(stage + at);
  }

 private:
  // Eight lanes copy each token, so a pass of the team covers kPassTokens of them.
  static constexpr int kLanes = 8, kRunBytes = kLanes * kCopyBytes, kPassTokens = kTeam / kLanes;
  static constexpr int kTokenBytes = kBlocks * kBlockInputs * 2;
  static constexpr int kPasses = kGroups * kColumns / kPassTokens;

  __device__ static int token(int pass) {
    return pass * kPassTokens + threadIdx.x % kTeam / kLanes;
  }
  __device__ static int offset(int token, int piece) {
    return token * kTokenBytes + (piece ^ token % 2 * 4) * kCopyBytes;
  }

  unsigned rows_[kPasses];  // where each starts, in pieces of 16 bytes
  int n_tokens_;
};

template <class Stream>
__device__ void multiply_group(const Operands& w, const uint4& x, float (&sums)[2][4]) {
#pragma unroll
  for (int two = 0; two < 2; ++two) {
    float dots[4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned (&even)[2] = w.pairs[half][2 * two], (&odd)[2] = w.pairs[half][2 * two + 1];
      const unsigned rows[4] = {even[0], odd[0], even[1], odd[1]};
      multiply_add<typename Stream::Element>(dots, rows, word_of(x, 2 * half),
                                             word_of(x, 2 * half + 1));
      if (half == 0 && !Stream::kIsHalved) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (Stream::kIsDense) {
          sums[two][i] += dots[i];
        } else {
          const float4& scales = w.scales[half];
          const float scale = two ? (i < 2 ? scales.z : scales.w) : (i < 2 ? scales.x : scales.y);
          sums[two][i] = fmaf(dots[i], scale, sums[two][i]);
        }
        dots[i] = 0;
      }
    }
  }
}

// Waits for this thread's copies into the oldest stage.
__device__ void wait_for_stage(int depth) {
  static_assert(kMostDepth == 4);
  wait_for_copies<2>();
  if (depth <= 3) wait_for_copies<1>();
  if (depth == 2) wait_for_copies<0>();
}

template <int kGroups, class Stream>
__device__ void multiply_slice(const Product& p, const Schedule& s, const Tile& tile, int slice,
                               const Stream& weights, Sums<kGroups>& sums) {
  constexpr bool kSharesX = kGroups > 1;
  constexpr int kTeam = kSharesX ? kStripPanels * kWarpSize : kWarpSize;
  const InputStream<kGroups, kTeam, Stream::kBlocks> inputs(p, tile);
  const int warp = threadIdx.x / kWarpSize, n_warps = blockDim.x / kWarpSize;
  char* const weight_ring = &shared_memory<char>() + warp * s.weight_bytes;
  char* const x_ring =
      &shared_memory<char>() + n_warps * s.weight_bytes + (kSharesX ? 0 : warp * s.x_bytes);
  const int begin = slice * s.slice_stages, end = min(begin + s.slice_stages, s.n_stages);

  // Each iteration refills the stage that the previous one used, and multiplies the oldest stage.
  // The first few iterations only fill the ring.
  int refilled = 0;
#pragma unroll 1
  for (int stage = begin + 1 - s.depth; stage < end; ++stage) {
    int oldest = refilled + s.ring_stage_bytes;
    if (oldest == s.depth * s.ring_stage_bytes) oldest = 0;
    if (stage >= begin) {
      wait_for_stage(s.depth);
      weights.settle(weight_ring + oldest);
    }
    if constexpr (kSharesX) {
      __syncthreads();
    } else {
      __syncwarp();
    }
    if (const int next = stage + s.depth - 1; next < end) {
      weights.fetch(weight_ring + refilled, next);
      inputs.template fetch<!Stream::kIsDense>(p, x_ring + refilled, next);
    }
    commit_copies();
    refilled = oldest;
    if (stage < begin) continue;

#pragma unroll(kSharesX ? 1 : Stream::kBlocks)
    for (int block = 0; block < Stream::kBlocks; ++block) {
      const Operands operands = weights.read(weight_ring + oldest, block);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        // Groups are skipped only in twos, so that two groups' products are in flight together.
        if (group % 2 == 0 && group > 0 && group * kColumns >= tile.n_tokens) break;
        multiply_group<Stream>(operands, inputs.read(x_ring + oldest, block, group), sums[group]);
      }
    }
  }
}

// Stores the sums in `rows`, which has 32 floats for each of the tile's tokens. The tokens lie
// `stride` floats apart.
template <int kGroups>
__device__ void store_sums(const Sums<kGroups>& sums, const Tile& tile, float* rows,
                           int64_t stride) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int i = 0; i < 2 * kGroups; ++i) {
    const int odd = i % 2, token = i / 2 * kColumns + lane % 4 * 2 + odd;
    const float (&own)[2][4] = sums[i / 2];
    if (token >= tile.n_tokens) continue;
    reinterpret_cast<float4*>(rows + token * stride)[lane / 4] = {own[0][odd], own[0][2 + odd],
                                                                  own[1][odd], own[1][2 + odd]};
  }
}

// Blocks that read the same weights are neighbours, and so find them in L2. Both kernels recompute
// their tile after the loop, so that it takes no registers inside it.
__device__ Tile tile_of_block(const Product& p, const Schedule& s) {
  return p.tile(s.tiles.remainder(blockIdx.x));
}

template <bool kIsDense>
__global__ void __launch_bounds__(kMostSlices* kWarpSize, kFewBlocks)
    multiply_few(Product p, Schedule s) {
  const int panel = s.tiles.quotient(blockIdx.x), slice = threadIdx.x / kWarpSize;
  Tile tile = tile_of_block(p, s);
  if (tile.n_tokens == 0) return;
  Sums<1> sums = {};
  with_stream<kIsDense>(p, tile, panel, panel, [&](const auto& weights) {
    multiply_slice<1>(p, s, tile, slice, weights, sums);
  });
  tile = tile_of_block(p, s);
  __syncthreads();  // The sums overwrite the ring.
  store_sums<1>(sums, tile, shared_memory<PanelShared>().sums(slice, 0), kPanelWidth);
  finish_panel(p, tile, panel);
}

// A warp's work in a block for many tokens. A strip's warps meet at barriers, so they must all have
// one format. Where a matrix changes its format, a new strip starts.
struct Strip {
  static int most(const Product& p) {
    const bool has_two_formats = p.first.n_panels && p.rest.n_panels;
    return ceil_div(p.n_panels(), kStripPanels) + has_two_formats;
  }

  __device__ Strip(const Product& p, const Schedule& s)
      : tile(tile_of_block(p, s)), slice(s.slices.remainder(s.tiles.quotient(blockIdx.x))) {
    const int index = s.slices.quotient(s.tiles.quotient(blockIdx.x));
    const int n_before_change = p.first.n_panels - p.n_skipped(tile) / kPanelWidth;
    const int change = min(max(n_before_change, 0), p.n_panels());
    // The last strip before the change may be short, which moves each later one back.
    const bool is_earlier = index * kStripPanels < change;
    first = index * kStripPanels - (is_earlier ? 0 : -change & (kStripPanels - 1));
    const int end = is_earlier ? change : p.n_panels(), own = first + threadIdx.x / kWarpSize;
    is_empty = tile.n_tokens == 0 || first >= end;
    has_panel = own < end;
    panel = min(own, end - 1);
  }

  Tile tile;
  int slice, first, panel;  // `first` is the first warp's panel
  bool is_empty;
  bool has_panel;  // A warp that has none helps to copy x, recomputes the last panel, and stores
                   // nothing.
};

template <bool kIsDense>
__global__ void __launch_bounds__(kStripPanels* kWarpSize, kManyBlocks)
    multiply_many(Product p, Schedule s) {
  constexpr int kGroups = kManyTokens / kColumns;
  Strip strip(p, s);
  const Tile& tile = strip.tile;
  if (strip.is_empty) return;
  Sums<kGroups> sums = {};
  with_stream<kIsDense>(p, tile, strip.first, strip.panel, [&](const auto& weights) {
    multiply_slice<kGroups>(p, s, tile, strip.slice, weights, sums);
  });
  strip = Strip(p, s);
  if (s.partial_sums) {
    const int64_t stride = int64_t{p.n_panels()} * kPanelWidth;
    float* rows = s.partial_sums + (int64_t{strip.slice} * p.n_tokens + tile.first) * stride;
    if (strip.has_panel) store_sums<kGroups>(sums, tile, rows + strip.panel * kPanelWidth, stride);
    return;
  }
  __syncthreads();  // The sums overwrite the ring.
  if (!strip.has_panel) return;
  float* rows = &shared_memory<float>() + threadIdx.x / kWarpSize * p.tile_size * kPanelWidth;
  store_sums<kGroups>(sums, tile, rows, kPanelWidth);
  __syncwarp();
#pragma unroll 1
  for (int index = 0; index < tile.n_tokens; ++index) {
    finish_token(p, tile, index, strip.panel, {rows + index * kPanelWidth, 0, 1});
  }
}

// Adds up the slices' partial sums. A warp takes one token of one panel. Bound by latency.
__global__ void add_up_slices(Product p, Schedule s) {
  const int64_t warp = thread_index() / kWarpSize, n_warps = int64_t{p.n_tokens} * p.n_panels();
  if (warp >= n_warps) return;
  const Tile tile{int(warp / p.n_panels()), 1, 0};
  const SliceSums sums{s.partial_sums + warp * kPanelWidth, n_warps * kPanelWidth, s.n_slices};
  finish_token(p, tile, 0, warp % p.n_panels(), sums);
}

// Up to 64 tokens, the slices depend on the matrix alone. An expert's matrix is not sliced, because
// the chosen experts already give enough warps.
Schedule sliced(const Product& p) {
  Schedule s{};
  s.tiles = Divisor(p.n_tiles);
  s.n_stages = ceil_div(p.n_inputs, stage_inputs(p));
  s.weight_bytes = stage_bytes(p);
  const int most_warp_bytes = s.weight_bytes + kFewTokens * stage_inputs(p) * 2;
  const int64_t n_wanted = p.experts ? 1 : kWarpsWanted / (int64_t{p.n_panels()} * p.n_tiles);
  const int n_fitting = kMostSharedBytes / (2 * most_warp_bytes);
  const int most = std::min({kMostSlices, n_fitting, int(ceil_div(s.n_stages, 2))});
  s.slice_stages = ceil_div(s.n_stages, std::clamp<int64_t>(n_wanted, 1, most));
  s.n_slices = ceil_div(s.n_stages, s.slice_stages);
  s.slices = Divisor(s.n_slices);
  return s;
}

// Chooses the ring's depth, and returns the shared memory that a block then needs. The ring is as
// deep as it can be while the device still runs the whole grid at once, because a second wave of a
// few blocks would leave the memory idle.
int fit_ring(const Plan& plan, Schedule& s, const Grid& grid, int n_copies_of_x, int most_warps) {
  const int n_warps = grid.n_threads / kWarpSize;
  s.ring_stage_bytes = n_warps * s.weight_bytes + n_copies_of_x * s.x_bytes;
  const auto is_one_wave = [&](int depth) {
    return grid.n_blocks <=
           resident_blocks(plan.device, depth * s.ring_stage_bytes, most_warps / n_warps);
  };
  s.depth = std::min(kMostDepth, kMostSharedBytes / s.ring_stage_bytes);
  if (is_one_wave(2)) {
    while (!is_one_wave(s.depth)) --s.depth;
  } else {
    // If the grid needs several waves anyway, more resident warps help more than a deeper ring.
    s.depth = std::min(s.depth, kMostDepth - 1);
  }
  return s.depth * s.ring_stage_bytes;
}

void add_few(Plan& plan, const Product& p, Schedule s) {
  s.x_bytes = p.tile_size * stage_inputs(p) * 2;
  Grid grid{int64_t{p.n_panels()} * p.n_tiles, 0, s.n_slices * kWarpSize};
  const int ring_bytes = fit_ring(plan, s, grid, s.n_slices, kFewBlocks * kMostSlices);
  grid.shared_bytes = std::max(ring_bytes, PanelShared::bytes(p, s.n_slices));
  add_launch(plan, grid, p.dense ? multiply_few<true> : multiply_few<false>, p, s);
}

void add_many(Plan& plan, const Product& p, Schedule s) {
  s.x_bytes = ceil_div(p.tile_size, 2 * kColumns) * 2 * kColumns * stage_inputs(p) * 2;
  Grid grid{int64_t{Strip::most(p)} * s.n_slices * p.n_tiles, 0, kStripPanels * kWarpSize};
  const int ring_bytes = fit_ring(plan, s, grid, 1, kManyBlocks * kStripPanels);
  const int sums_bytes = kStripPanels * p.tile_size * kPanelWidth * sizeof(float);
  grid.shared_bytes = std::max(ring_bytes, sums_bytes);
  // Within this kernel, a warp finishes its tokens one by one, while the memory is idle. A second
  // launch is faster if each token must first read what it adds to, or if many tokens need an
  // activation. An expert has few tokens, so its activation stays here.
  const bool is_slow_to_finish =
      p.adds || p.residual || (p.activates && !p.experts && p.tile_size > 2 * kColumns);
  const bool has_second_launch = s.n_slices > 1 || is_slow_to_finish;
  const int64_t n_rows = int64_t{p.n_tokens} * p.n_panels();
  if (has_second_launch) s.partial_sums = plan.scratch<float>(s.n_slices * n_rows * kPanelWidth);
  add_launch(plan, grid, p.dense ? multiply_many<true> : multiply_many<false>, p, s);
  if (has_second_launch) add_launch(plan, {ceil_div(n_rows, kWarps)}, add_up_slices, p, s);
}

}  // namespace

void add_tensor_core_product(Plan& plan, const Product& p) {
  if (p.n_outputs == 0) return;
  p.tile_size <= kFewTokens ? add_few(plan, p, sliced(p)) : add_many(plan, p, sliced(p));
}

}  // namespace kvext::cuda
