// All that the kernels need from CUDA beyond its built-in names, PTX included. The tests compile
// the same kernels for the host by putting their own version of this header on the include path.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstring>
#include <type_traits>

#include "cuda/kernels.h"

namespace kvext::cuda {

template <class T>
__device__ inline T& shared_memory() {
  extern __shared__ uint4 bytes[];
  return *reinterpret_cast<T*>(bytes);
}

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Loads 16 bytes that no kernel is writing. They bypass L1, which leaves it for data that is
// reused.
__device__ inline uint4 load_once(const void* from) {
  uint4 to;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
               : "l"(__cvta_generic_to_global(from)));
  return to;
}

// Returns (word & mask) ^ bits in one instruction. The compiler would use two when both are
// constants.
__device__ inline unsigned mask_and_flip(unsigned word, unsigned mask, unsigned bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// A pair is two 16-bit floats in one word.
template <class T>
__device__ inline unsigned round_to_pair(float low, float high) {
  unsigned pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
__device__ inline unsigned subtract_pairs(unsigned a, unsigned b) {
  std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162> x, y;
  memcpy(static_cast<void*>(&x), &a, sizeof a), memcpy(static_cast<void*>(&y), &b, sizeof b);
  x = __hsub2(x, y);
  memcpy(&a, &x, sizeof a);
  return a;
}

// Subtracts the low or the high half of `b` from both halves of `a`. All are float16.
__device__ inline unsigned subtract_half(unsigned a, unsigned b, bool is_high) {
  __half2 x, y;
  memcpy(static_cast<void*>(&x), &a, sizeof a), memcpy(static_cast<void*>(&y), &b, sizeof b);
  x = __hsub2(x, is_high ? __high2half2(y) : __low2half2(y));
  memcpy(&a, &x, sizeof a);
  return a;
}

// Starts copying 4, 8 or 16 bytes into shared memory. Unless `exists`, it reads nothing and fills
// them with zeros.
template <int kBytes = 16>
__device__ inline void copy_async(void* to, const void* from, bool exists) {
#define KVEXT_COPY(level)                                                               \
  asm volatile("{ .reg .pred is_absent; setp.eq.u32 is_absent, %3, 0; cp.async." level  \
               ".shared.global [%0], [%1], %2, is_absent; }" ::"r"(shared_address(to)), \
               "l"(__cvta_generic_to_global(from)), "n"(kBytes), "r"(int{exists})       \
               : "memory")
  if constexpr (kBytes == 16) {
    KVEXT_COPY("cg");  // Only copies of this size can bypass L1.
  } else {
    KVEXT_COPY("ca");
  }
#undef KVEXT_COPY
}

// Starts filling 16 bytes of shared memory with the first `n_bytes` of `from`, and then zeros.
__device__ inline void copy_first_async(void* to, const void* from, int n_bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(n_bytes)
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `kPending` of this thread's committed groups are unfinished.
template <int kPending>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8 x 8 matrices of 16-bit elements. Lanes 8 i to 8 i + 7 give the addresses of the rows
// of matrix i.
template <bool kTransposed>
__device__ inline void load_matrices(unsigned (&to)[4], const void* row) {
#define KVEXT_LDMATRIX(suffix)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                         \
               : "r"(shared_address(row))                                                   \
               : "memory")
  if constexpr (kTransposed) {
    KVEXT_LDMATRIX(".trans");
  } else {
    KVEXT_LDMATRIX("");
  }
#undef KVEXT_LDMATRIX
}

// sums (16 x 8) += a (16 x 16) times b (16 x 8), across the warp.
template <class T>
__device__ inline void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b_low,
                                    unsigned b_high) {
#define KVEXT_MMA(type)                                                               \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
  if constexpr (std::is_same_v<T, __half>) {
    KVEXT_MMA("f16");
  } else {
    KVEXT_MMA("bf16");
  }
#undef KVEXT_MMA
}

// Returns the handle by which CUDA's runtime launches a kernel.
template <class... Arguments>
const void* entry_point(void (*kernel)(Arguments...)) {
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace kvext::cuda
