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
Blocks blocks(Target, py::handle stored, const char* name, int64_t n_panels, int n_inputs);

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
Linear linear(Target, py::handle out, py::handle x, py::handle weights, py::handle bias);
Linear add_linear(Target, py::handle out, py::handle x, py::handle weights, py::handle bias);
LookUp look_up(Target, py::handle out, py::handle weights, py::handle ids, float scale);

}  // namespace kvext::bind
