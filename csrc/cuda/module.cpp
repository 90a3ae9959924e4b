// kvext.ops._cuda: a queue that launches kernels on one of torch's streams.
#include "bind/arguments.h"
#include "cuda/kernels.h"

namespace kvext::cuda {
namespace {

namespace py = pybind11;

class Queue {
 public:
  // `allocate(n_bytes)` returns a tensor on the device. Torch's allocator orders its reuse behind
  // the stream's work, so it need not outlive the launch.
  Queue(int device, std::uintptr_t stream, bool tensor_cores, py::function allocate)
      : device_(device),
        stream_(reinterpret_cast<void*>(stream)),
        tensor_cores_(tensor_cores),
        allocate_(std::move(allocate)) {}

  bind::Target target() const { return {device_, 16}; }

  template <class Kernel>
  void submit(const Kernel& kernel) {
    py::list held;
    const auto workspace = [&](int64_t bytes) {
      const py::object tensor = allocate_(bytes);
      held.append(tensor);
      return bind::Tensor(tensor, "workspace", target()).data;
    };
    launch(Stream{device_, stream_, tensor_cores_, workspace}, kernel);
  }

 private:
  int device_;
  void* stream_;
  bool tensor_cores_;
  py::function allocate_;
};

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  module.attr("BUILD") = KVEXT_CUDA_BUILD;
  py::class_<Queue> queue(module, "Queue", py::module_local());
  queue.def(py::init<int, std::uintptr_t, bool, py::function>());
  bind::def_kernels(queue);
}

}  // namespace kvext::cuda
