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

// The CUDA versions that the installed driver supports and that this module was built with, each
// as 1000 times the major version plus 10 times the minor one.
int driver_version();
int runtime_version();

// Returns how many blocks with that much shared memory the device can run at once, given that
// their threads and registers allow `most_per_multiprocessor`.
int resident_blocks(int device, int shared_bytes, int most_per_multiprocessor);

// Starts the launches in order, and returns without waiting for them.
void launch_plainly(const std::vector<Launch>&, int device, void* stream);

// A CUDA graph, which starts all the launches with one call. It is built node by node and not
// captured from a stream, so nothing that another thread or the garbage collector does meanwhile
// can disturb it.
class Graph {
 public:
  Graph(const std::vector<Launch>&, int device);
  void launch(void* stream) const;

 private:
  int device_;
  std::shared_ptr<void> executable_;
};

}  // namespace kvext::cuda
