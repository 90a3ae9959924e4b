// Stands in for csrc/cuda/platform/platform.cuh, so that the kernels compile and run on the host.
#pragma once

#include <math.h>
#include <string.h>

#include <algorithm>
#include <stdexcept>
#include <string>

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

inline float __shfl_xor_sync(unsigned mask, float x, int lanes) {
  if (mask != 0xffffffff) shim::fail("only whole warps can shuffle here");
  return shim::exchange(x, threadIdx.x % 32 ^ lanes);
}

namespace kvext::cuda {

template <class T>
T& shared_memory() {
  return *static_cast<T*>(shim::shared_memory());
}

template <class... Arguments>
void launch_blocks(const Stream&, int n_blocks, int n_threads, int shared_bytes,
                   void (*kernel)(Arguments...), Arguments... arguments) {
  shim::run_grid(n_blocks, n_threads, shared_bytes, [&] { kernel(arguments...); });
}

}  // namespace kvext::cuda
