// kvext.ops._cpu: a queue that runs kernels at once, or records them to be replayed.
#include <algorithm>

#include "bind/queue.h"
#include "cpu/indices.h"

namespace kvext::cpu {
namespace {

namespace py = pybind11;

using Set = InstructionSet;
constexpr const char* kSetNames[] = {"portable", "neon",   "avx2",
                                     "avx2vnni", "avx512", "avx512vnni"};

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (Set set : runnable_sets()) names.push_back(kSetNames[int(set)]);
  return names;
}

void check_float32(const char* name, const Heads& activations) {
  if (activations.dtype != Dtype::kFloat32) {
    throw py::type_error(std::string(name) + " must be torch.float32 on the CPU");
  }
}

Rows rows_of(bind::Target target, py::handle weight) {
  const bind::Tensor rows(weight, "rows", target);
  rows.floating().shaped({bind::kAny, bind::kAny}, "[n_outputs, n_inputs]").last_axis_contiguous();
  return {rows.heads(), rows.size(0), rows.size(1)};
}

FillPanels fill_panels(bind::Target target, py::handle result, py::handle weight) {
  const Rows rows = rows_of(target, weight);
  const bind::Tensor panels(result, "panels", target);
  panels.typed({rows.weights.dtype});
  panels.shaped({ceil_div(rows.n_outputs, kPanelWidth), rows.n_inputs, kPanelWidth},
                "[n_panels, n_inputs, panel_width]");
  return {rows, panels.contiguous().data};
}

SumSquares sum_squares(bind::Target target, py::handle result, py::handle weight) {
  const Rows rows = rows_of(target, weight);
  const bind::Tensor sums(result, "sums", target);
  sums.typed({Dtype::kFloat32}).shaped({rows.n_inputs}, "[n_inputs]");
  return {rows, sums.contiguous().as<float>()};
}

Quantize quantize(bind::Target target, py::handle records, py::handle weight,
                  py::handle input_scales) {
  const Rows rows = rows_of(target, weight);
  const bind::Tensor scales(input_scales, "input_scales", target);
  scales.typed({Dtype::kFloat32}).shaped({rows.n_inputs}, "[n_inputs]");
  const Blocks blocks =
      bind::blocks(target, records, "blocks", ceil_div(rows.n_outputs, kPanelWidth), rows.n_inputs);
  if (blocks.record_bytes != blocks.bits * kRowBytes + kPanelWidth * 2 ||
      blocks.scale_type != Dtype::kBFloat16 || blocks.is_float) {
    bind::refuse("blocks must have only a bfloat16 scale for each block");
  }
  return {rows, blocks, scales.contiguous().as<float>()};
}

// bind::Tensor has no uint8 type, so the codes come packed four to an int32.
Pack pack(bind::Target target, py::handle records, py::handle words) {
  const bind::Tensor codes(words, "codes", target);
  codes.typed({Dtype::kInt32}).contiguous();
  codes.shaped({bind::kAny, bind::kAny, kBlockInputs / 4}, "[n_outputs, n_blocks, 8]");
  const int n_outputs = codes.size(0), n_blocks = codes.size(1);
  return {bind::blocks(target, records, "blocks", ceil_div(n_outputs, kPanelWidth),
                       n_blocks * kBlockInputs),
          codes.as<uint8_t>(), n_outputs, n_blocks};
}

// Adds kernels to a program, using the builds for one instruction set.
class Processor {
 public:
  Processor(const std::string& instruction_set, bool attends_in_integers)
      : attends_in_integers_(attends_in_integers) {
    static const std::vector<Set> sets = runnable_sets();
    const auto is_named = [&](Set set) { return kSetNames[int(set)] == instruction_set; };
    const auto found = std::find_if(sets.begin(), sets.end(), is_named);
    if (found == sets.end()) bind::refuse("this processor cannot run " + instruction_set);
    set_ = *found;
  }

  bind::Target target() const { return {bind::kHost, 1}; }

  template <class Kernel>
  void check(const Kernel& kernel) const {
    check_indices(kernel);
  }

  void clear() { program_.clear(); }

  void run(bind::Where n_threads) {
    py::gil_scoped_release release;
    program_.run(std::max(int(n_threads), 1));
  }

  void add(const Append& a) { add_stages(program_, a); }
  void add(const Compact& c) { add_stages(program_, c); }
  void add(const FillPanels& f) { add_stages(program_, f); }
  void add(const SumSquares& s) { add_vector(s); }
  void add(const Pack& p) { add_stages(program_, p); }
  void add(const RopeAppend& r) { check_float32("q", r.q), add_vector(r); }
  void add(const Norm& n) { check_float32("x", n.x), add_vector(n); }
  void add(const Activate& a) { check_float32("out", a.out), add_vector(a); }
  void add(Attention a) { a.takes_integers = attends_in_integers_, add_with_vnni(a); }
  void add(const LookUp& l) { check_float32("out", l.out), add_vector(l); }
  void add(const Route& r) { add_vector(r); }
  void add(const Mix& m) { check_float32("x", m.x), add_vector(m); }
  void add(const Convolve& c) { check_float32("x", c.x), add_vector(c); }
  void add(const DeltaRule& d) { check_float32("v", d.v), add_vector(d); }
  void add(const Quantize& q) { add_vector(q); }

  void add(const Linear& linear) {
    check_float32("x", linear.x);
    if (linear.dense) return add_vector(linear);
    add_with_vnni(BlockLinear{linear});
  }

  auto profile(int n_threads) {
    std::vector<std::tuple<std::string, int64_t, double, double>> stages;
    for (const StageTime& stage : program_.profile(std::max(n_threads, 1))) {
      stages.emplace_back(stage.name, stage.bytes, stage.seconds, stage.waiting);
    }
    return stages;
  }

  std::vector<int64_t> task_counts() const { return program_.task_counts(); }

 private:
  template <class Kernel>
  void add_with_vnni(const Kernel& kernel) {
#ifdef __x86_64__
    if (set_ == Set::kAvx512Vnni) return add_vector_stages<Set::kAvx512Vnni>(program_, kernel);
    if (set_ == Set::kAvx2Vnni) return add_vector_stages<Set::kAvx2Vnni>(program_, kernel);
#endif
    add_vector(kernel);
  }

  template <class Kernel>
  void add_vector(const Kernel& kernel) {
#if defined(__aarch64__)
    if (set_ == Set::kNeon) return add_vector_stages<Set::kNeon>(program_, kernel);
#elif defined(__x86_64__)
    if (set_ >= Set::kAvx512) return add_vector_stages<Set::kAvx512>(program_, kernel);
    if (set_ >= Set::kAvx2) return add_vector_stages<Set::kAvx2>(program_, kernel);
#endif
    add_vector_stages<Set::kPortable>(program_, kernel);
  }

  Set set_;
  bool attends_in_integers_;
  Program program_;
};

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.attr("PANEL_WIDTH") = kPanelWidth;
  module.attr("BLOCK_INPUTS") = kBlockInputs;
  module.def("instruction_sets", instruction_sets);
  module.def("use_openmp", [](py::function address_of) {
    return use_openmp([&](const char* name) { return address_of(name).cast<std::uintptr_t>(); });
  });
  auto queue = bind::def_queue<Processor, std::string, bool>(module);
  queue.def("task_counts", [](const bind::Queue<Processor>& q) { return q.device.task_counts(); });
  queue.def("profile", [](bind::Queue<Processor>& q, int n) { return q.device.profile(n); });
  bind::def_kernel(queue, "fill_panels", fill_panels);
  bind::def_kernel(queue, "sum_squares", sum_squares);
  bind::def_kernel(queue, "quantize", quantize);
  bind::def_kernel(queue, "pack", pack);
}

}  // namespace kvext::cpu
