// Stands in for csrc/cuda/platform/platform.cuh, so that the kernels compile and run on the host.
#pragma once

#include <math.h>
#include <string.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "block.h"
#include "cuda/kernels.h"
#include "runtime.h"

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __syncthreads() shim::block_barrier(__LINE__)

using shim::blockDim;
using shim::blockIdx;
using shim::gridDim;
using shim::threadIdx;
using std::max;
using std::min;

// As on a GPU, an access through it must be aligned; the sanitized build checks that.
struct __attribute__((aligned(16), may_alias)) uint4 {
  unsigned x, y, z, w;
};

struct __attribute__((aligned(8), may_alias)) uint2 {
  unsigned x, y;
};

struct __attribute__((aligned(16), may_alias)) float4 {
  float x, y, z, w;
};

struct __attribute__((aligned(8), may_alias)) float2 {
  float x, y;
};

inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

struct __half {
  _Float16 value;
};

struct __nv_bfloat16 {
  uint16_t bits;
};

inline float __half2float(__half x) { return shim::kHalves[__builtin_bit_cast(uint16_t, x)]; }
inline __half __float2half_rn(float x) { return {static_cast<_Float16>(x)}; }

inline float __bfloat162float(__nv_bfloat16 x) {
  return __builtin_bit_cast(float, uint32_t{x.bits} << 16);
}

inline __nv_bfloat16 __float2bfloat16_rn(float x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x), kept = bits >> 16, cut = bits & 0xffff;
  if (x != x) return {0x7fff};
  return {uint16_t(kept + (cut > 0x8000 || (cut == 0x8000 && kept % 2)))};
}

template <class T>
const T* from_each_lane(const T& mine) {
  static_assert(sizeof(T) <= shim::kGatherBytes);
  return static_cast<const T*>(shim::gather(&mine, sizeof mine));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T x, int lanes) {
  if (mask != 0xffffffff) shim::fail("only whole warps can shuffle here");
  return from_each_lane(x)[threadIdx.x % 32 ^ lanes];
}

inline unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
  const uint64_t both = uint64_t{b} << 32 | a;
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i)
    picked |= unsigned(both >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return picked;
}

inline void __syncwarp() { from_each_lane(0); }

// One thread runs at a time, and sees every earlier write. So a missing fence cannot show here.
inline void __threadfence() {}
inline unsigned atomicAdd(unsigned* at, unsigned x) { return std::exchange(*at, *at + x); }
inline int atomicAdd(int* at, int x) { return std::exchange(*at, *at + x); }
inline unsigned atomicInc(unsigned* at, unsigned last) {
  return std::exchange(*at, *at >= last ? 0 : *at + 1);
}

namespace kvext::cuda {

inline uint4 load_once(const void* from) { return *static_cast<const uint4*>(from); }

inline unsigned mask_and_flip(unsigned word, unsigned mask, unsigned bits) {
  return (word & mask) ^ bits;
}

template <class T>
float half_of(unsigned pair, int half) {
  const T x = __builtin_bit_cast(T, uint16_t(pair >> 16 * half));
  if constexpr (std::is_same_v<T, __half>) {
    return __half2float(x);
  } else {
    return __bfloat162float(x);
  }
}

template <class T>
unsigned round_to_pair(float low, float high) {
  const auto bits = [](float x) -> unsigned {
    return std::is_same_v<T, __half> ? __builtin_bit_cast(uint16_t, __float2half_rn(x))
                                     : __float2bfloat16_rn(x).bits;
  };
  return bits(low) | bits(high) << 16;
}

template <class T>
unsigned subtract_pairs(unsigned a, unsigned b) {
  return round_to_pair<T>(half_of<T>(a, 0) - half_of<T>(b, 0), half_of<T>(a, 1) - half_of<T>(b, 1));
}

inline unsigned subtract_half(unsigned a, unsigned b, bool is_high) {
  return subtract_pairs<__half>(a, (is_high ? b >> 16 : b & 0xffff) * 0x10001);
}

template <class T>
T& shared_memory() {
  return *static_cast<T*>(shim::shared_memory());
}

template <int kBytes = 16>
void copy_async(void* to, const void* from, bool exists) {
  shim::copy_async(to, from, kBytes, exists ? kBytes : 0);
}

inline void copy_first_async(void* to, const void* from, int n_bytes) {
  shim::copy_async(to, from, 16, n_bytes);
}

using shim::commit_copies;

template <int kPending>
void wait_for_copies() {
  shim::wait_for_copies(kPending);
}

// The layouts below are those of the PTX manual's sections on ldmatrix and on mma.m16n8k16.
// Each lane reads its own row before the warp meets, so a missing __syncwarp can show.
template <bool kTransposed>
void load_matrices(unsigned (&to)[4], const void* row) {
  using Row = std::array<uint16_t, 8>;
  const Row* rows = from_each_lane(__builtin_bit_cast(Row, *static_cast<const uint4*>(row)));
  const int group = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i, rows += 8) {
    const auto at = [&](int j) { return unsigned{kTransposed ? rows[j][group] : rows[group][j]}; };
    to[i] = at(first) | at(first + 1) << 16;
  }
}

struct Fragments {
  unsigned a[4], b[2];
};

// The product, [16, 8], of the whole warp's fragments.
template <class T>
void multiply_fragments(const void* given, void* result) {
  float a[16][16], b[16][8], product[16][8] = {};
  for (int lane = 0; lane < 32; ++lane) {
    const Fragments& own = static_cast<const Fragments*>(given)[lane];
    for (int half = 0; half < 2; ++half) {
      const int group = lane / 4, k = lane % 4 * 2 + half;
      for (int i = 0; i < 4; ++i) a[group + i % 2 * 8][k + i / 2 * 8] = half_of<T>(own.a[i], half);
      for (int i = 0; i < 2; ++i) b[k + i * 8][group] = half_of<T>(own.b[i], half);
    }
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }
  memcpy(result, product, sizeof product);
}

template <class T>
void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b_low, unsigned b_high) {
  const Fragments mine{{a[0], a[1], a[2], a[3]}, {b_low, b_high}};
  const auto* product =
      static_cast<const float (*)[8]>(shim::gather(&mine, sizeof mine, multiply_fragments<T>));
  for (int i = 0; i < 4; ++i) {
    sums[i] += product[threadIdx.x % 32 / 4 + i / 2 * 8][threadIdx.x % 4 * 2 + i % 2];
  }
}

template <class... Arguments, size_t... kIndex>
shim::Call bind_arguments(void (*kernel)(Arguments...), void** addresses,
                          std::index_sequence<kIndex...>) {
  return std::bind(kernel, *static_cast<Arguments*>(addresses[kIndex])...);
}

template <class... Arguments>
const void* entry_point(void (*kernel)(Arguments...)) {
  return shim::register_kernel(reinterpret_cast<const void*>(kernel), [kernel](void** addresses) {
    return bind_arguments(kernel, addresses, std::index_sequence_for<Arguments...>{});
  });
}

}  // namespace kvext::cuda
