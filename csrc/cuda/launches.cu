#include "cuda/device.cuh"

namespace kvext::cuda {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
  }
}

// Makes a device the thread's current one, until this object is destroyed.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }

  ~OnDevice() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

// Raises the kernel's limit on shared memory, if the launch needs that. The limit applies to all
// launches of the kernel, so it is always raised to the maximum. Otherwise a smaller launch could
// lower it below what a launch in an existing graph needs.
void allow_shared_memory(const Launch& launch) {
  if (launch.shared_bytes > 48 << 10) {  // the most that a block gets without asking
    check(cudaFuncSetAttribute(launch.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kMostSharedBytes));
  }
}

void** arguments_of(const Launch& launch) { return const_cast<void**>(launch.arguments.data()); }

}  // namespace

int driver_version() {
  int version;
  check(cudaDriverGetVersion(&version));
  return version;
}

int runtime_version() { return CUDART_VERSION; }

int resident_blocks(int device, int shared_bytes, int most_per_multiprocessor) {
  constexpr int kSystemBytes = 1024;  // CUDA keeps this much shared memory for each block.
  int n_multiprocessors, capacity;
  check(cudaDeviceGetAttribute(&n_multiprocessors, cudaDevAttrMultiProcessorCount, device));
  check(cudaDeviceGetAttribute(&capacity, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device));
  const int n_fitting = capacity / (shared_bytes + kSystemBytes);
  return n_multiprocessors * std::clamp(n_fitting, 1, most_per_multiprocessor);
}

void launch_plainly(const std::vector<Launch>& launches, int device, void* stream) {
  const OnDevice current(device);
  for (const Launch& launch : launches) {
    allow_shared_memory(launch);
    check(cudaLaunchKernel(launch.kernel, dim3(launch.n_blocks), dim3(launch.n_threads),
                           arguments_of(launch), launch.shared_bytes,
                           static_cast<cudaStream_t>(stream)));
  }
}

Graph::Graph(const std::vector<Launch>& launches, int device) : device_(device) {
  const OnDevice current(device);
  cudaGraph_t graph;
  check(cudaGraphCreate(&graph, 0));
  const std::shared_ptr<void> owner(graph, cudaGraphDestroy);
  cudaGraphNode_t last = nullptr;
  for (const Launch& launch : launches) {
    allow_shared_memory(launch);
    cudaKernelNodeParams parameters{};
    parameters.func = const_cast<void*>(launch.kernel);
    parameters.gridDim = dim3(launch.n_blocks), parameters.blockDim = dim3(launch.n_threads);
    parameters.sharedMemBytes = launch.shared_bytes;
    parameters.kernelParams = arguments_of(launch);
    const cudaGraphNode_t before = last;
    check(cudaGraphAddKernelNode(&last, graph, before ? &before : nullptr, before ? 1 : 0,
                                 &parameters));
  }
  cudaGraphExec_t executable;
  check(cudaGraphInstantiateWithFlags(&executable, graph, 0));
  executable_.reset(executable, cudaGraphExecDestroy);  // CUDA lets a running graph finish first
}

void Graph::launch(void* stream) const {
  const OnDevice current(device_);
  check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(executable_.get()),
                        static_cast<cudaStream_t>(stream)));
}

}  // namespace kvext::cuda
