// Turns each kernel's Python arguments into its checked description, for either back end.
#pragma once

#include <pybind11/stl.h>

#include <array>
#include <optional>

#include "bind/tensor.h"
#include "kernels.h"

namespace kvext::bind {

float* floats_or_null(Target, py::handle tensor, const char* name,
                      const std::vector<int64_t>& shape, const char* axes);

Append append(Target, py::handle k_pages, py::handle v_pages, py::handle k, py::handle v,
              py::handle slots);
RopeAppend rope_append(Target, py::handle k_pages, py::handle v_pages, py::handle q, py::handle k,
                       py::handle v, py::handle slots, py::handle rotation);
Compact compact(Target, py::handle k_pages, py::handle v_pages, py::handle src_slots,
                py::handle dst_slots);
Attention attention(Target, py::handle out, py::handle lse, py::handle q, py::handle k_pages,
                    py::handle v_pages, py::handle page_table, py::handle kv_lens,
                    py::handle kv_starts, py::handle rows, std::optional<float> scale, int window,
                    std::optional<std::array<int, 4>> sparsity);
Norm norm(Target, py::handle out, py::handle x, py::handle residual, py::handle weight,
          py::handle bias, float eps, bool centered);
Activate activate(Target, py::handle out, py::handle x, const std::string& kind, float limit);

// Binds `name`: check the arguments with `describe`, then hand the result to the queue.
template <class Queue, class Description, class... Arguments>
void def_kernel(py::class_<Queue>& queue, const char* name,
                Description (*describe)(Target, Arguments...)) {
  queue.def(name, [describe](Queue& self, Arguments... arguments) {
    self.submit(describe(self.target(), arguments...));
  });
}

// The kernels that both back ends have.
template <class Queue>
void def_kernels(py::class_<Queue>& queue) {
  def_kernel(queue, "append", append);
  def_kernel(queue, "rope_append", rope_append);
  def_kernel(queue, "compact", compact);
  def_kernel(queue, "attention", attention);
  def_kernel(queue, "norm", norm);
  def_kernel(queue, "activate", activate);
}

}  // namespace kvext::bind
