// out = x W^T + bias for a few tokens of float16 or bfloat16, on tensor cores. Bound by memory.
//
// Weights go from memory straight into the 16 rows of a product, and tokens are its 8 columns. The
// order of a product's inputs and rows is free, so each lane feeds it the piece that it has loaded,
// and nothing passes through shared memory. Codes go in as the whole numbers that they are, and a
// group's scale is applied to its sums in float32.
#include "cuda/linear.cuh"

namespace kvext::cuda {
namespace {

constexpr int kColumns = 8;

// The codes in the low bits of a word's halves, less their zero. In the low bits of a power of two,
// a code adds to it exactly.
template <class T, class C>
__device__ unsigned pair_of(unsigned word) {
  constexpr unsigned kBoth = 0x10001;
  if constexpr (std::is_same_v<T, __half> || C::kBits < 8) {
    constexpr unsigned kPower = std::is_same_v<T, __half> ? 0x6400 : 0x4300;  // 1024, or 128
    return subtract_pairs<T>(mask_and_flip(word, C::kMask * kBoth, kPower * kBoth),
                             (kPower + C::kZero) * kBoth);
  } else {
    // bfloat16 has room for seven bits. The eighth chooses between subtracting 256 and 128.
    return subtract_pairs<T>(mask_and_flip(word, 0x7f * kBoth, 0x4300 * kBoth),
                             mask_and_flip(word, 0x80 * kBoth, 0x4380 * kBoth));
  }
}

template <class T, class Reader, int kGroups>
struct Loaded {
  typename Reader::Piece piece;
  Eight<T> x[kGroups];
  Eight<float> input_scales;
};

// `sums` is [kGroups] of columns, by the piece's two pairs of outputs.
template <class T, class Reader, int kGroups>
__device__ void multiply(const Reader& reader, const Loaded<T, Reader, kGroups>& in, bool is_scaled,
                         float (&sums)[kGroups][2][4]) {
  const auto weights = [&](int output, int pair) {
    if constexpr (Reader::kIsDense) {
      return word_of(in.piece.outputs[output].pieces[0], pair);
    } else {
      return pair_of<T, typename Reader::Codes>(reader.shifted(in.piece, output, pair));
    }
  };
  unsigned x[kGroups][4];
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    const auto scaled = [&](int i) {
      return is_scaled ? in.x[g][i] * in.input_scales[i] : in.x[g][i];
    };
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      x[g][pair] = Reader::kIsDense ? word_of(in.x[g].pieces[0], pair)
                                    : round_to_pair<T>(scaled(pair), scaled(pair + 4));
    }
  }
#pragma unroll
  for (int two = 0; two < 2; ++two) {
    unsigned rows[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) rows[i / 4][i % 4] = weights(2 * two + i % 2, i / 2);
    const auto add = [&](bool takes_part, float even_scale, float odd_scale) {
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        float dots[4] = {};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          multiply_add<T>(dots, rows[i], takes_part ? x[g][2 * i] : 0,
                          takes_part ? x[g][2 * i + 1] : 0);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[g][two][i] += dots[i] * (i < 2 ? even_scale : odd_scale);
      }
    };
    const float even = reader.scale(in.piece, 2 * two), odd = reader.scale(in.piece, 2 * two + 1);
    if constexpr (!Reader::kIsDense) {
      if (reader.blocks.offsets_at) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float offset = reader.offset(in.piece, 2 * two + i % 2);
          rows[i / 4][i % 4] =
              subtract_pairs<T>(rows[i / 4][i % 4], round_to_pair<T>(offset, offset));
        }
      }
      // A product sums over four lanes, of which two hold each group. So it is taken once for each
      // group, with zeros in place of the other's inputs.
      if (reader.blocks.is_halved) {
        const float other_even = __shfl_xor_sync(kWholeWarp, even, 2);
        const float other_odd = __shfl_xor_sync(kWholeWarp, odd, 2);
#pragma unroll
        for (unsigned half = 0; half < 2; ++half) {
          const bool is_own = threadIdx.x % 4 / 2 == half;
          add(is_own, is_own ? even : other_even, is_own ? odd : other_odd);
        }
        continue;
      }
    }
    add(true, even, odd);
  }
}

template <class T, bool kIsDense, int kGroups>
__global__ void __launch_bounds__(kMostLinearThreads)
    multiply_on_tensor_cores(FusedLinear l, PanelMoments* moments) {
  const Tile<kGroups * kColumns> tile(l);
  const int lane = threadIdx.x % kWarpSize, column = lane / 4, place = lane / 4 * kPieceOutputs;
  const bool is_scaled = !kIsDense && l.input_scales;
  float sums[kGroups][2][4] = {};
  with_reader<T, kIsDense>(
      l, tile.n_skipped(l), tile.panel, tile.output(l, place), [&](const auto& reader) {
        using Reader = std::decay_t<decltype(reader)>;
        const auto load = [&](int block) {
          Loaded<T, Reader, kGroups> loaded{reader.load(block), {}, {}};
          const int first = first_input(block);
#pragma unroll
          for (int g = 0; g < kGroups; ++g) {
            const int token = g * kColumns + column;
            if (first < l.n_inputs && token < tile.n_tokens) {
              loaded.x[g] = Eight<T>::load(l.x.at<T>(tile.first_x(l) + token) + first);
            }
          }
          if (is_scaled && first < l.n_inputs)
            loaded.input_scales = Eight<float>::load(l.input_scales + first);
          return loaded;
        };
        // Sixteen tokens' inputs leave registers for fewer pieces.
        constexpr int kRun = Reader::kInFlight, kInFlight = kGroups == 1 ? kRun : 2;
        stream_blocks<kRun, kInFlight>(
            l, load, [&](int, const auto& loaded) { multiply(reader, loaded, is_scaled, sums); });
      });
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float* of_token = tile.sums(threadIdx.x / kWarpSize, g * kColumns + lane % 4 * 2 + i % 2);
      of_token[place + i / 2] = sums[g][i / 4][i % 4];
    }
  }
  finish<T>(l, tile, moments);
}

template <class T, int kGroups>
void add_groups(Plan& plan, const FusedLinear& l) {
  add_launch(plan, Tile<kGroups * kColumns>::grid(l),
             l.dense ? multiply_on_tensor_cores<T, true, kGroups>
                     : multiply_on_tensor_cores<T, false, kGroups>,
             l, static_cast<PanelMoments*>(plan.workspace));
}

template <class T>
void add_for_type(Plan& plan, const FusedLinear& l) {
  l.experts || l.n_tokens <= kColumns ? add_groups<T, 1>(plan, l) : add_groups<T, 2>(plan, l);
}

}  // namespace

bool add_tensor_core_linear(Plan& plan, const FusedLinear& l) {
  const bool is_aligned = (reinterpret_cast<std::intptr_t>(l.x.data) | l.x.token_stride) % 16 == 0;
  if (l.x.dtype == Dtype::kFloat32 || l.n_inputs % 8 || !is_aligned) return false;
  l.x.dtype == Dtype::kFloat16 ? add_for_type<__half>(plan, l)
                               : add_for_type<__nv_bfloat16>(plan, l);
  return true;
}

}  // namespace kvext::cuda
