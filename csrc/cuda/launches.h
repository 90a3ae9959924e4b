// Kernel launches as data, and the two ways to start them. Only launches.cu calls CUDA's runtime.
#pragma once

#include <memory>
#include <vector>

namespace kvext::cuda {

struct Launch {
  const void* kernel;
  int n_blocks, n_threads, shared_bytes;
  std::vector<void*> arguments;  // their addresses, within `values`
  std::shared_ptr<void> values;
};

// One after another. It returns without waiting for them.
void launch_plainly(const std::vector<Launch>&, int device, void* stream);

// The same launches, started by one call. It is built node by node and not captured from a stream,
// so nothing that another thread or the garbage collector does meanwhile can disturb it.
class Graph {
 public:
  Graph(const std::vector<Launch>&, int device);
  void launch(void* stream) const;

 private:
  int device_;
  std::shared_ptr<void> executable_;
};

}  // namespace kvext::cuda
