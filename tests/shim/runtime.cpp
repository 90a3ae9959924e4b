#include "runtime.h"

#include <map>
#include <memory>
#include <set>
#include <stdexcept>
#include <vector>

#include "block.h"

namespace shim {

struct Node {
  Call launch;
  std::vector<const Node*> after;
};

struct Graph {
  std::vector<std::shared_ptr<Node>> nodes;
};

namespace {

struct Kernel {
  std::function<Call(void**)> bind;
  size_t most_shared_bytes = 48 << 10;
};

std::map<const void*, Kernel> kernels;

// Empty if CUDA would refuse it.
Call prepared(const void* function, dim3 grid, dim3 block, void** arguments, size_t shared_bytes) {
  const Kernel& kernel = kernels.at(function);
  if (shared_bytes > kernel.most_shared_bytes) return {};
  return [=, &kernel, call = kernel.bind(arguments)] {
    if (shared_bytes > kernel.most_shared_bytes) {
      throw std::runtime_error("a kernel's limit on shared memory fell under a graph's need");
    }
    run_grid(grid.x, block.x, shared_bytes, call);
  };
}

void run(const Node* node, std::set<const Node*>& started) {
  if (!started.insert(node).second) return;
  for (const Node* earlier : node->after) run(earlier, started);
  node->launch();
}

}  // namespace

const void* register_kernel(const void* kernel, std::function<Call(void**)> bind) {
  kernels.try_emplace(kernel, Kernel{std::move(bind)});
  return kernel;
}

}  // namespace shim

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorInvalidDevice ? "invalid device ordinal" : "invalid argument";
}

cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

// The device is tiny, so that small tests have more work than its resident blocks take at once.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? 1 : 100 << 10;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : cudaSuccess; }

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int value) {
  return shim::kernels.at(kernel).most_shared_bytes = value, cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  const shim::Call launch = shim::prepared(kernel, grid, block, arguments, shared_bytes);
  return launch ? (launch(), cudaSuccess) : cudaErrorInvalidValue;
}

cudaError_t cudaGraphCreate(cudaGraph_t* graph, unsigned) {
  return *graph = new shim::Graph, cudaSuccess;
}

cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t* node, cudaGraph_t graph,
                                   const cudaGraphNode_t* after, size_t n_after,
                                   const cudaKernelNodeParams* p) {
  const shim::Call launch =
      shim::prepared(p->func, p->gridDim, p->blockDim, p->kernelParams, p->sharedMemBytes);
  if (!launch) return cudaErrorInvalidValue;
  *node = graph->nodes.emplace_back(new shim::Node{launch, {after, after + n_after}}).get();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  return *executable = new shim::Graph(*graph), cudaSuccess;
}

// The last nodes run as early as their edges allow, so a missing edge shows.
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
  std::set<const shim::Node*> started;
  for (auto node = graph->nodes.rbegin(); node != graph->nodes.rend(); ++node)
    shim::run(node->get(), started);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return cudaGraphDestroy(graph); }
