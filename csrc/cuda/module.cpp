// kvext.ops._cuda: a queue that launches kernels on one of torch's streams, or records them.
#include <pybind11/functional.h>

#include "bind/queue.h"
#include "cuda/program.h"

namespace kvext::cuda {
namespace {

namespace py = pybind11;

using Flags = std::array<bool, 4>;

struct Gpu : Program {
  Gpu(int device, Flags fast, Workspace workspace, std::uintptr_t counter)
      : Program(device, {fast[0], fast[1], fast[2], fast[3]}, std::move(workspace), counter) {}

  bind::Target target() const { return {device(), 16}; }

  // Reading an index on the host would wait for the device, so only the kernels guard against bad
  // ones.
  template <class Kernel>
  void check(const Kernel&) const {}
};

Choose choose(bind::Target target, py::handle out, py::handle scores, py::handle settings,
              py::handle bits) {
  using bind::kAny;
  const bind::Tensor results(out, "results", target), logits(scores, "logits", target);
  const bind::Tensor rules(settings, "rules", target), masks(bits, "masks", target);
  logits.typed({Dtype::kFloat32}).shaped({kAny, kAny}, "[n_rows, vocab_size]").contiguous();
  const int n_rows = logits.size(0), vocab_size = logits.size(1);
  rules.typed({Dtype::kInt32}).shaped({n_rows, sizeof(Rule) / 4}, "[n_rows, words]").aligned();
  masks.typed({Dtype::kInt32}).shaped({kAny, ceil_div(vocab_size, 32)}, "[n_masks, words]");
  results.typed({Dtype::kInt32}).shaped({n_rows, kAny, sizeof(Ranked) / 4}, "[n_rows, places, 3]");
  if (results.size(1) == 0) bind::refuse("results has no places");
  if (vocab_size == 0 || vocab_size > 1 << 24) {
    bind::refuse("logits has " + std::to_string(vocab_size) + " ids, but must have 1 to 2^24");
  }
  return {logits.as<float>(),
          rules.contiguous().as<Rule>(),
          masks.contiguous().as<uint32_t>(),
          results.contiguous().as<Ranked>(),
          n_rows,
          vocab_size,
          masks.size(0),
          results.size(1) - 1};
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  using Queue = bind::Queue<Gpu>;
  module.attr("BUILD") = KVEXT_CUDA_BUILD;
  module.def("driver_version", driver_version);
  module.def("runtime_version", runtime_version);
  auto queue = bind::def_queue<Gpu, int, Flags, Program::Workspace, std::uintptr_t>(module);
  bind::def_kernel(queue, "choose", choose);
  queue.def_property_readonly("n_launches", [](const Queue& q) { return q.device.n_launches(); });
  queue.def_property_readonly("has_graph", [](const Queue& q) { return q.device.has_graph(); });
}

}  // namespace kvext::cuda
