// The CUDA kernels, as the host sees them. Each launches on the stream and returns at once.
#pragma once

#include <functional>

#include "../kernels.h"

namespace kvext::cuda {

struct Stream {
  int device;
  void* handle;
  bool tensor_cores;  // whether attention may use them
  // Device memory that may be used by what is launched on this stream before the call returns.
  std::function<void*(int64_t bytes)> workspace;
};

void launch(const Stream&, const Append&);
void launch(const Stream&, const RopeAppend&);
void launch(const Stream&, const Compact&);
void launch(const Stream&, const Attention&);
void launch(const Stream&, const Norm&);
void launch(const Stream&, const Activate&);

}  // namespace kvext::cuda
