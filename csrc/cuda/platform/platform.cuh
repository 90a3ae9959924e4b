// All that the kernels need from CUDA beyond its built-in names. The tests compile the same
// kernels for the host by putting their own version of this header on the include path.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/kernels.h"

namespace kvext::cuda {

template <class T>
__device__ inline T& shared_memory() {
  extern __shared__ uint4 bytes[];
  return *reinterpret_cast<T*>(bytes);
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
  }
}

template <class... Arguments>
void launch_blocks(const Stream& stream, int n_blocks, int n_threads, int shared_bytes,
                   void (*kernel)(Arguments...), Arguments... arguments) {
  int previous;
  check(cudaGetDevice(&previous));
  if (previous != stream.device) check(cudaSetDevice(stream.device));
  void* pointers[] = {&arguments...};
  const cudaError_t status =
      cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(n_blocks), dim3(n_threads),
                       pointers, shared_bytes, static_cast<cudaStream_t>(stream.handle));
  if (previous != stream.device) check(cudaSetDevice(previous));
  check(status);
}

}  // namespace kvext::cuda
