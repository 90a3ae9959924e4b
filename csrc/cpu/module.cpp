// kvext.ops._cpu: a queue that runs kernels at once, or records them to be replayed.
#include <algorithm>

#include "bind/arguments.h"
#include "cpu/indices.h"

namespace kvext::cpu {
namespace {

namespace py = pybind11;

// The builds that this processor can run, from the plainest, in the order of InstructionSet.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> names{"portable"};
#ifdef KVEXT_X86
#define HAS __builtin_cpu_supports
  if (!HAS("avx2") || !HAS("fma") || !HAS("f16c")) return names;
  names.push_back("avx2");
  if (HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl")) {
    names.push_back("avx512");
  }
#endif
  return names;
}

void check_float32(const char* name, const Heads& activations) {
  if (activations.dtype != Dtype::kFloat32) {
    throw py::type_error(std::string(name) + " must be torch.float32 on the CPU");
  }
}

Linear linear(bind::Target target, py::handle result, py::handle input, py::handle weight,
              py::handle offsets) {
  const bind::Tensor out(result, "out", target), x(input, "x", target);
  const bind::Tensor panels(weight, "panels", target);
  x.typed({Dtype::kFloat32}).shaped({bind::kAny, bind::kAny}, "[n_tokens, n_inputs]");
  out.typed({Dtype::kFloat32}).shaped({x.size(0), bind::kAny}, "[n_tokens, n_outputs]");
  panels.floating().shaped({ceil_div(out.size(1), kPanelWidth), x.size(1), kPanelWidth},
                           "[n_panels, n_inputs, panel_width]");
  if (x.size(1) == 0) bind::refuse("x has no inputs");
  const float* bias = nullptr;
  if (!offsets.is_none()) {
    const bind::Tensor b(offsets, "bias", target);
    bias = b.typed({Dtype::kFloat32}).shaped({out.size(1)}, "[n_outputs]").contiguous().as<float>();
  }
  return {out.last_axis_contiguous().writable().heads(),
          x.last_axis_contiguous().heads(),
          panels.contiguous().data,
          panels.dtype,
          bias,
          x.size(0),
          x.size(1),
          out.size(1)};
}

class Queue {
 public:
  // With 0 threads it records: the caller keeps every tensor alive, and calls `replay`.
  Queue(const std::string& instruction_set, int n_threads) : n_threads_(n_threads) {
    static const std::vector<std::string> names = instruction_sets();
    const auto found = std::find(names.begin(), names.end(), instruction_set);
    if (found == names.end()) bind::refuse("this processor cannot run " + instruction_set);
    set_ = static_cast<InstructionSet>(found - names.begin());
  }

  bind::Target target() const { return {bind::kHost, 1}; }

  template <class Kernel>
  void submit(const Kernel& kernel) {
    if (n_threads_ == 0) return add(kernel);
    check_indices(kernel);
    program_.clear();
    add(kernel);
    replay(n_threads_);
  }

  void replay(int n_threads) {
    py::gil_scoped_release release;
    program_.run(std::max(n_threads, 1));
  }

 private:
  void add(const Append& a) { add_stages(program_, a); }
  void add(const Compact& c) { add_stages(program_, c); }
  void add(const RopeAppend& r) { check_float32("q", r.q), add_vector(r); }
  void add(const Norm& n) { check_float32("x", n.x), add_vector(n); }
  void add(const Activate& a) { check_float32("x", a.x), add_vector(a); }
  void add(const Attention& a) { add_vector(a); }
  void add(const Linear& l) { add_vector(l); }

  template <class Kernel>
  void add_vector(const Kernel& kernel) {
    using Set = InstructionSet;
#ifdef KVEXT_X86
    if (set_ == Set::kAvx512) return add_vector_stages<Set::kAvx512>(program_, kernel);
    if (set_ == Set::kAvx2) return add_vector_stages<Set::kAvx2>(program_, kernel);
#endif
    add_vector_stages<Set::kPortable>(program_, kernel);
  }

  InstructionSet set_;
  int n_threads_;
  Program program_;
};

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.attr("PANEL_WIDTH") = kPanelWidth;
  module.def("instruction_sets", instruction_sets);
  py::class_<Queue> queue(module, "Queue", py::module_local());
  queue.def(py::init<const std::string&, int>()).def("replay", &Queue::replay);
  bind::def_kernels(queue);
  bind::def_kernel(queue, "linear", linear);
}

}  // namespace kvext::cpu
