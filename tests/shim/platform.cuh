// Stands in for csrc/cuda/platform/platform.cuh, so that the kernels compile and run on the host.
#pragma once

#include <math.h>
#include <string.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "block.h"
#include "cuda/kernels.h"

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __syncthreads() shim::block_barrier(__LINE__)

using shim::blockIdx;
using shim::threadIdx;
using std::min;

// As on a GPU, an access through it must be aligned; the sanitized build checks that.
struct __attribute__((aligned(16), may_alias)) uint4 {
  unsigned x, y, z, w;
};

struct __half {
  _Float16 value;
};

struct __nv_bfloat16 {
  uint16_t bits;
};

inline float __half2float(__half x) { return x.value; }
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

inline float __shfl_xor_sync(unsigned mask, float x, int lanes) {
  if (mask != 0xffffffff) shim::fail("only whole warps can shuffle here");
  return from_each_lane(x)[threadIdx.x % 32 ^ lanes];
}

inline void __syncwarp() { from_each_lane(0); }

namespace kvext::cuda {

template <class T>
T& shared_memory() {
  return *static_cast<T*>(shim::shared_memory());
}

inline void copy_async(void* to, const void* from, bool exists) {
  shim::copy_async(to, exists ? from : nullptr);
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

template <class T>
void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b_low, unsigned b_high) {
  struct Fragments {
    float a[8], b[4];
  } mine;
  const auto element = [](unsigned pair, int half) {
    const T x = __builtin_bit_cast(T, uint16_t(pair >> 16 * half));
    if constexpr (std::is_same_v<T, __half>) {
      return __half2float(x);
    } else {
      return __bfloat162float(x);
    }
  };
  for (int i = 0; i < 8; ++i) mine.a[i] = element(a[i / 2], i % 2);
  for (int i = 0; i < 4; ++i) mine.b[i] = element(i < 2 ? b_low : b_high, i % 2);
  const Fragments* lanes = from_each_lane(mine);
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) {
      sums[i] += lanes[row % 8 * 4 + k % 8 / 2].a[k / 8 * 4 + row / 8 * 2 + k % 2] *
                 lanes[column * 4 + k % 8 / 2].b[k / 8 * 2 + k % 2];
    }
  }
}

template <class... Arguments>
void launch_blocks(const Stream&, int n_blocks, int n_threads, int shared_bytes,
                   void (*kernel)(Arguments...), Arguments... arguments) {
  shim::run_grid(n_blocks, n_threads, shared_bytes, [&] { kernel(arguments...); });
}

}  // namespace kvext::cuda
