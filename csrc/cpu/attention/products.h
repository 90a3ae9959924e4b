// Attention's two matrix multiplications, q . K and weights . V, for many queries and one block of
// keys, in float32 or in 16-bit integers. Each SIMD lane holds one query, so the softmax never has
// to sum across lanes.
#pragma once

#include "cpu/attention/tile.h"

namespace kvext::cpu {
namespace {

constexpr int kStripVectors = 3;
constexpr int kStripRows = kRegisters == 32 ? 8 : 4;  // divides every head size

// A strip is the queries that are multiplied together. This holds one float, or one pair of 16-bit
// integers, for each of them. A tile's last strip may use fewer of the vectors.
struct Strip {
  Vec part[kStripVectors];

  float& operator[](int query) { return reinterpret_cast<float*>(part)[query]; }
};

// The online softmax of a strip: each query's top score and total weight so far.
struct Progress {
  Strip top, total;
  Strip q_scale;  // only for integers
};

// Calls finish(r, h, sum over i of a[r * row_stride + i * stride] * b[i].part[h]).
template <int kVectors, class A, class Finish>
inline void multiply_strips(const A* a, int row_stride, int stride, const Strip* b, int depth,
                            Finish finish) {
  constexpr bool kIsFloat = std::is_same_v<A, float>;
  std::conditional_t<kIsFloat, Vec, Ints> sums[kStripRows][kVectors] = {};
  const auto step = [&]() __attribute__((always_inline)) {
    Vec column[kVectors];
    KVEXT_UNROLL
    for (int h = 0; h < kVectors; ++h) column[h] = b->part[h];
    KVEXT_UNROLL
    for (int r = 0; r < kStripRows; ++r) {
      KVEXT_UNROLL
      for (int h = 0; h < kVectors; ++h) {
        if constexpr (kIsFloat) {
          sums[r][h] = fma(splat(a[r * row_stride]), column[h], sums[r][h]);
        } else {
          sums[r][h] = dot(Ints(a[r * row_stride] + Bits{}), Ints(column[h]), sums[r][h]);
        }
      }
    }
    a += stride;
    ++b;
  };
  // With integers in 16 registers, GCC's own unrolling spills the sums.
  if constexpr (kRegisters == 16 && !kIsFloat) {
    if (depth % 2) step();
    _Pragma("GCC unroll 1") for (int i = 0; i < depth / 2; ++i) step(), step();
  } else {
    _Pragma("GCC unroll 2") for (int i = 0; i < depth; ++i) step();
  }
  KVEXT_UNROLL
  for (int r = 0; r < kStripRows; ++r) {
    KVEXT_UNROLL
    for (int h = 0; h < kVectors; ++h) finish(r, h, __builtin_convertvector(sums[r][h], Vec));
  }
}

template <int kVectors>
inline void raise_to_tops(Vec (&tops)[kVectors], const Strip* scores, int n_keys) {
  for (int key = 0; key < n_keys; ++key) {
    KVEXT_UNROLL
    for (int h = 0; h < kVectors; ++h) tops[h] = max(tops[h], scores[key].part[h]);
  }
}

// Returns one vector of a key or a value, from element `i` on, as floats.
template <class T>
inline Vec element(const T* head, int i, int dim, float scale) {
  const Vec x = i < dim ? load(head + i, dim - i) : Vec{};
  return KeyBlock<T>::kIsScaled ? x * scale : x;
}

// Multiplies in float32. IntegerProducts has the same methods. For both, `memory` must have room
// for `n_floats(dim)` floats.
class FloatProducts {
 public:
  static constexpr int kMostVectors = kStripVectors;

  static int n_floats(int dim) { return 2 * kBlockKeys * (dim + kGap); }

  FloatProducts(float* memory, int dim)
      : dim_(dim), pitch_(dim + kGap), k_(memory), v_(memory + kBlockKeys * pitch_) {}

  void set_query(Strip* q, Progress&, int lane, const float* head) const {
    for (int d = 0; d < dim_; ++d) q[d][lane] = head[d];
  }

  template <class T>
  void take(const KeyBlock<T>& block) {
    const int dim = dim_, pitch = pitch_;  // copies, which the stores cannot change
    const auto widen = [&](float* to, const T* const* heads, const float* scales) {
      for (int key = 0; key < kBlockKeys; ++key, to += pitch) {
        const T* head = heads[key];
        const float scale = scales[key];
        _Pragma("GCC unroll 4") for (int i = 0; i < dim; i += kLanes) {
          store(to + i, element(head, i, kLanes <= 8 ? i + kLanes : dim, scale));
        }
      }
    };
    widen(v_, block.v, block.v_scales);
    widen(k_, block.k, block.k_scales);
  }

  // Scores kStripRows keys, from `key` on.
  template <int kVectors>
  void score(Strip* scores, int key, const Strip* q, const Progress&) const {
    multiply_strips<kVectors>(k_ + key * pitch_, pitch_, 1, q, dim_,
                              [&](int r, int h, Vec sum) { scores[key + r].part[h] = sum; });
  }

  template <int kVectors>
  void add_values(Strip* values, Progress& progress, Strip* scores, int n_keys) const {
    Vec tops[kVectors], weights[kVectors] = {};
    std::copy_n(progress.top.part, kVectors, tops);
    raise_to_tops(tops, scores, n_keys);
    for (int key = 0; key < n_keys; ++key) {
      KVEXT_UNROLL
      for (int h = 0; h < kVectors; ++h) {
        weights[h] += scores[key].part[h] = exp2(scores[key].part[h] - tops[h]);
      }
    }
    Strip rescale;
    for (int h = 0; h < kVectors; ++h) {
      rescale.part[h] = exp2(progress.top.part[h] - tops[h]);
      progress.total.part[h] = fma(progress.total.part[h], rescale.part[h], weights[h]);
      progress.top.part[h] = tops[h];
    }
    asm("" : "+m"(rescale));  // keeps it in memory, which frees registers for the multiplication
    for (int d = 0; d < dim_; d += kStripRows) {
      multiply_strips<kVectors>(v_ + d, 1, pitch_, scores, n_keys, [&](int r, int h, Vec sum) {
        values[d + r].part[h] = fma(rescale.part[h], values[d + r].part[h], sum);
      });
    }
  }

 private:
  static constexpr int kGap = 16;  // keeps a column of V from crowding into a few cache sets

  int dim_, pitch_;
  float *k_, *v_;
};

// Multiplies in 16-bit integers, which gives twice as many products for each instruction. Each
// operand is scaled so that no sum can overflow, which leaves it about as precise as float16. A
// query and a key are scaled by their lengths, a weight by its block's largest weight, and a value
// by its column's sum.
class IntegerProducts {
 public:
  // Without VNNI, each product needs a register before it is added, and 16 are then too few.
  static constexpr int kMostVectors =
      kRegisters == 32 || kInstructionSet == InstructionSet::kAvx2Vnni ? kStripVectors : 2;

  static int n_floats(int dim) { return kBlockKeys * (n_pairs(dim) + pitch(dim) / 2) + pitch(dim); }

  IntegerProducts(float* memory, int dim)
      : dim_(dim),
        v_scales_(memory),
        k_(reinterpret_cast<uint32_t*>(memory + pitch(dim))),
        v_(k_ + kBlockKeys * n_pairs(dim)) {}

  void set_query(Strip* q, Progress& progress, int lane, const float* head) const {
    uint32_t pairs[kMaxHeadDim / 2];
    progress.q_scale[lane] = round_head(pairs, head);
    for (int i = 0; i < n_pairs(dim_); ++i) std::memcpy(&q[i][lane], pairs + i, sizeof(float));
  }

  template <class T>
  void take(const KeyBlock<T>& block) {
    for (int key = 0; key < kBlockKeys; ++key) {
      const float scale = round_head(k_ + key * n_pairs(dim_), block.k[key]);
      k_scales_[key] = block.kIsScaled ? scale * block.k_scales[key] : scale;
    }
    for (int i = 0; i < dim_; i += kLanes) {
      Vec column[kBlockKeys], totals[2] = {}, tops[2] = {};
      for (int key = 0; key < kBlockKeys; key += 2) {
        KVEXT_UNROLL
        for (int j = 0; j < 2; ++j) {
          const Vec x = column[key + j] =
              element(block.v[key + j], i, dim_, block.v_scales[key + j]);
          const Vec size = Vec(Bits(x) & 0x7fffffff);
          totals[j] += size, tops[j] = max(tops[j], size);
        }
      }
      const Vec scale = max((totals[0] + totals[1]) / kMostColumn, max(tops[0], tops[1]) / kMost);
      const Vec inverse = scale > kLeast ? 1.0f / scale : Vec{};
      store(v_scales_ + i, scale);
      for (int key = 0; key < kBlockKeys; key += 2) {
        const Bits pairs = paired(column[key] * inverse, column[key + 1] * inverse);
        std::memcpy(v_ + key / 2 * pitch(dim_) + i, &pairs, sizeof pairs);
      }
    }
  }

  template <int kVectors>
  void score(Strip* scores, int key, const Strip* q, const Progress& progress) const {
    const int depth = n_pairs(dim_);
    multiply_strips<kVectors>(k_ + key * depth, depth, 1, q, depth, [&](int r, int h, Vec sum) {
      scores[key + r].part[h] = sum * progress.q_scale.part[h] * k_scales_[key + r];
    });
  }

  template <int kVectors>
  void add_values(Strip* values, Progress& progress, Strip* scores, int n_keys) const {
    Vec tops[kVectors], weights[kVectors] = {};
    std::fill_n(tops, kVectors, splat(kLowest));
    raise_to_tops(tops, scores, n_keys);
    if (n_keys % 2) std::fill_n(scores[n_keys].part, kVectors, splat(-kInfinity));
    const int depth = (n_keys + 1) / 2;
    for (int i = 0; i < depth; ++i) {
      KVEXT_UNROLL
      for (int h = 0; h < kVectors; ++h) {
        const Vec even = weight_of(scores[2 * i].part[h] - tops[h]);
        const Vec odd = weight_of(scores[2 * i + 1].part[h] - tops[h]);
        weights[h] += even + odd, scores[i].part[h] = Vec(paired(even, odd));
      }
    }
    Strip rescales[2];  // for the earlier blocks, and for this one
    for (int h = 0; h < kVectors; ++h) {
      const Vec top = max(progress.top.part[h], tops[h]);
      const Vec earlier = rescales[0].part[h] = exp2(progress.top.part[h] - top);
      const Vec own = rescales[1].part[h] = exp2(tops[h] - top) / kMostWeight;
      progress.total.part[h] = fma(progress.total.part[h], earlier, weights[h] * own);
      progress.top.part[h] = top;
    }
    asm("" : "+m"(rescales));  // keeps them in memory, which frees registers
    for (int d = 0; d < dim_; d += kStripRows) {
      multiply_strips<kVectors>(v_ + d, 1, pitch(dim_), scores, depth, [&](int r, int h, Vec sum) {
        Vec& value = values[d + r].part[h];
        value = fma(sum * v_scales_[d + r], rescales[1].part[h], value * rescales[0].part[h]);
      });
    }
  }

 private:
  static constexpr float kMost = 32700, kMostWeight = 16384, kMostColumn = 130000, kLeast = 1e-30f;

  // Each pair holds two elements of a head that are kLanes apart.
  static int n_pairs(int dim) { return (dim + 2 * kLanes - 1) / (2 * kLanes) * kLanes; }
  static int pitch(int dim) { return 2 * n_pairs(dim) + 16; }

  static Bits paired(Vec low, Vec high) {
    return (Bits(low + kRounder) & 0xffff) | Bits(high + kRounder) << 16;
  }

  // Returns kMostWeight * 2^x for x up to 0, only as precisely as an integer of that size needs.
  static Vec weight_of(Vec x) {
    x = max(x, splat(-60));
    const Vec shifted = x + kRounder, fraction = x - (shifted - kRounder);
    Vec series = splat(9.5701e-3f * kMostWeight);
    for (float term : {5.59179e-2f, 0.240247f, 0.693122f, 1.0f}) {
      series = fma(series, fraction, splat(term * kMostWeight));
    }
    return series * Vec((Bits(shifted) + 127) << 23);
  }

  // Rounds a head to pairs of 16-bit integers, and returns the scale that restores its values.
  template <class T>
  float round_head(uint32_t* pairs, const T* head) const {
    const auto at = [&](int i) { return i < dim_ ? load(head + i, dim_ - i) : Vec{}; };
    Vec squares{};
    for (int i = 0; i < dim_; i += kLanes) squares = fma(at(i), at(i), squares);
    const float scale = std::sqrt(sum(squares)) / kMost, inverse = scale > kLeast ? 1 / scale : 0;
    for (int i = 0; i < dim_; i += 2 * kLanes) {
      const Bits two = paired(at(i) * inverse, at(i + kLanes) * inverse);
      std::memcpy(pairs + i / 2, &two, sizeof two);
    }
    return scale;
  }

  int dim_;
  float *v_scales_, k_scales_[kBlockKeys];
  uint32_t *k_, *v_;
};

}  // namespace
}  // namespace kvext::cpu
