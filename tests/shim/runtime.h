// Stands in for the part of CUDA's runtime that csrc/cuda/launches.cu calls. There is one device,
// and a launch has finished when it returns.
#pragma once

#include <cstddef>
#include <functional>

namespace shim {

using Call = std::function<void()>;

// `bind` copies a launch's arguments from their addresses, as the runtime does. Returns `kernel`.
const void* register_kernel(const void* kernel, std::function<Call(void**)> bind);

struct Graph;
struct Node;

}  // namespace shim

#define CUDART_VERSION 13000

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidDevice };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxSharedMemoryPerMultiprocessor };
using cudaStream_t = struct Stream*;
using cudaGraph_t = shim::Graph*;
using cudaGraphExec_t = shim::Graph*;
using cudaGraphNode_t = shim::Node*;

struct dim3 {
  explicit dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};

struct cudaKernelNodeParams {
  void* func;
  dim3 gridDim = dim3(), blockDim = dim3();
  unsigned sharedMemBytes;
  void** kernelParams;
};

const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaDriverGetVersion(int*);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device);
cudaError_t cudaGetDevice(int*);
cudaError_t cudaSetDevice(int);
cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int value);
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t);
cudaError_t cudaGraphCreate(cudaGraph_t*, unsigned flags);
cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t*, cudaGraph_t, const cudaGraphNode_t* after,
                                   size_t n_after, const cudaKernelNodeParams*);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t*, cudaGraph_t, unsigned long long flags);
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t);
cudaError_t cudaGraphDestroy(cudaGraph_t);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t);
