// What the kernels share: element types, warp sums and the shape of a launch.
#pragma once

#include <platform.cuh>

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>

namespace kvext::cuda {

constexpr int kWarpSize = 32, kThreads = 128, kWarps = kThreads / kWarpSize;
constexpr int kMostSharedBytes = 99 << 10;  // the most that every supported GPU gives one block
constexpr unsigned kWholeWarp = 0xffffffff;
constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

__device__ inline float widen(float x) { return x; }
__device__ inline float widen(__half x) { return __half2float(x); }
__device__ inline float widen(__nv_bfloat16 x) { return __bfloat162float(x); }

// Float16 saturates, because one infinite key would turn its whole row into NaN. A model never has
// float16 activations, so only its K and V are rounded in this way.
template <class T>
__device__ inline T narrow(float x) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(x > 65504.0f ? 65504.0f : x < -65504.0f ? -65504.0f : x);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(x);
  } else {
    return x;
  }
}

// Eight elements in their stored type. A load does not wait for its data, so a thread that loads
// several of these before it widens the first has all the loads in flight.
template <class T>
struct Eight {
  static constexpr int kPieces = sizeof(T) / 2;

  // `from` must be aligned to 16 bytes.
  __device__ static Eight load(const T* from) {
    Eight loaded;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) loaded.pieces[i] = reinterpret_cast<const uint4*>(from)[i];
    return loaded;
  }

  // `from` may have any alignment. Only the first `n` elements are read, and the rest are zeros.
  __device__ static Eight load(const T* from, int n) {
    if (is_whole(from, n)) return load(from);
    T elements[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) elements[i] = i < n ? from[i] : T{};
    return of(elements);
  }

  __device__ static void store(T* to, int n, const float (&values)[8]) {
    T elements[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) elements[i] = narrow<T>(values[i]);
    if (is_whole(to, n)) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) reinterpret_cast<uint4*>(to)[i] = of(elements).pieces[i];
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i < n) to[i] = elements[i];
      }
    }
  }

  // `to` must be aligned to 16 bytes. An infinite value stays infinite, even in float16.
  __device__ static void store_unclamped(T* to, const float (&x)[8]) {
    if constexpr (std::is_same_v<T, float>) {
      reinterpret_cast<float4*>(to)[0] = {x[0], x[1], x[2], x[3]};
      reinterpret_cast<float4*>(to)[1] = {x[4], x[5], x[6], x[7]};
    } else {
      *reinterpret_cast<uint4*>(to) = {round_to_pair<T>(x[0], x[1]), round_to_pair<T>(x[2], x[3]),
                                       round_to_pair<T>(x[4], x[5]), round_to_pair<T>(x[6], x[7])};
    }
  }

  __device__ float operator[](int index) const {
    T elements[8];
    memcpy(static_cast<void*>(elements), pieces, sizeof pieces);
    return widen(elements[index]);
  }

  __device__ static bool is_whole(const T* at, int n) {
    return n >= 8 && reinterpret_cast<std::uintptr_t>(at) % 16 == 0;
  }

  __device__ static Eight of(const T (&elements)[8]) {
    Eight packed;
    memcpy(packed.pieces, elements, sizeof elements);
    return packed;
  }

  uint4 pieces[kPieces];
};

template <>
struct Eight<int8_t> {
  // `from` must be aligned to 8 bytes.
  __device__ static Eight load(const int8_t* from) {
    return {*reinterpret_cast<const uint64_t*>(from)};
  }

  __device__ float operator[](int index) const { return int8_t(codes >> 8 * index); }

  uint64_t codes;
};

// Calls `body` with a value of the element type, for code that is too rarely run to be worth a
// kernel for each type.
template <class Body>
__device__ inline void with_device_type(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat16) return body(__half{});
  if (dtype == Dtype::kBFloat16) return body(__nv_bfloat16{});
  body(float{});
}

// A power of two that scales values of up to `largest` into float16's range. It leaves the largest
// just under 2^15, so float16 keeps all its 11 bits for values down to 2^-28 of that.
struct HalfRange {
  __device__ explicit HalfRange(float largest) {
    const unsigned exponent = max(__float_as_uint(largest) >> 23, 15u) - 14;
    unit = __uint_as_float(exponent << 23);
    inverse = __uint_as_float((254 - exponent) << 23);
  }

  float unit, inverse;
};

// Divides numbers from 0 to 2^31 - 1 by a positive constant, with one multiplication and one shift.
// A GPU has no instruction for integer division, and takes about 25 instructions for it.
class Divisor {
 public:
  Divisor() : Divisor(1) {}

  explicit Divisor(int value) : value_(value) {
    while (int64_t{1} << shift_ < value) ++shift_;
    multiplier_ = (((uint64_t{1} << shift_) - value) << 32) / value + 1;
  }

  KVEXT_BOTH int value() const { return value_; }
  __device__ int quotient(int x) const { return (__umulhi(x, multiplier_) + x) >> shift_; }
  __device__ int remainder(int x) const { return x - quotient(x) * value_; }

 private:
  int value_, shift_ = 0;
  unsigned multiplier_;
};

// Returns the sum over each aligned run of `n_lanes` lanes, which is a power of two. The whole warp
// must call this.
template <class T>
__device__ inline T lane_sum(T x, int n_lanes = kWarpSize) {
  for (int step = n_lanes / 2; step > 0; step /= 2) x += __shfl_xor_sync(kWholeWarp, x, step);
  return x;
}

__device__ inline float lane_max(float x, int n_lanes = kWarpSize) {
  for (int step = n_lanes / 2; step > 0; step /= 2) {
    x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, step));
  }
  return x;
}

__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

struct Grid {
  int64_t n_blocks;
  int shared_bytes = 0, n_threads = kThreads;
};

// Returns enough threads to give each item one, rounded up to whole warps and limited to `most`.
inline int threads_for(int64_t n_items, int most) {
  return std::clamp<int64_t>(ceil_div(n_items, kWarpSize) * kWarpSize, kWarpSize, most);
}

template <class... Arguments>
void add_launch(Plan& plan, Grid grid, void (*kernel)(Arguments...), Arguments... arguments) {
  if (grid.n_blocks > std::numeric_limits<int>::max()) {
    throw std::length_error("the call needs " + std::to_string(grid.n_blocks) +
                            " CUDA blocks, but a launch takes under 2^31: split it");
  }
  if (grid.n_blocks == 0) return;
  const auto values = std::make_shared<std::tuple<Arguments...>>(arguments...);
  const auto addresses = [](auto&... each) { return std::vector<void*>{&each...}; };
  plan.launches.push_back({entry_point(kernel), int(grid.n_blocks), grid.n_threads,
                           grid.shared_bytes, std::apply(addresses, *values), values});
}

// Calls `body` with a value of the element type.
template <class Body>
void with_type(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat16) return body(__half{});
  if (dtype == Dtype::kBFloat16) return body(__nv_bfloat16{});
  body(float{});
}

// Calls `body` with a value of the activations' type and one of the pages' type. Unless the pages
// are int8, the activations must be float32 or of the pages' type.
template <class Body>
void with_types(Dtype activations, Dtype pages, Body body) {
  if (pages == Dtype::kInt8) return with_type(activations, [&](auto q) { body(q, int8_t{}); });
  with_type(pages, [&](auto t) { activations == pages ? body(t, t) : body(float{}, t); });
}

}  // namespace kvext::cuda
