// Checks each kernel's Python arguments, and converts them to its struct in kernels.h.
#pragma once

#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <optional>

#include "bind/tensor.h"
#include "kernels.h"

namespace kvext::bind {

// Returns the enum member called `name`. `names` lists the members' names in order.
template <class Kind>
Kind named(const char* what, const std::string& name, std::initializer_list<const char*> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) refuse("unknown " + std::string(what) + " " + name);
  return Kind(found - names.begin());
}

float* floats_or_null(Target, py::handle tensor, const char* name,
                      const std::vector<int64_t>& shape, const char* axes);
Blocks blocks(Target, py::handle stored, const char* name, int64_t n_panels, int n_inputs);

Append append(Target, py::handle k_pages, py::handle v_pages, py::handle k, py::handle v,
              py::handle slots);
RopeAppend rope_append(Target, py::handle k_pages, py::handle v_pages, py::handle q, py::handle k,
                       py::handle v, py::handle slots, py::handle rotation);
RopeAppend checked_rope_append(Target, py::handle k_pages, py::handle v_pages, py::handle q,
                               py::handle k, py::handle v, py::handle slots, py::handle rotation,
                               py::handle overflowed);
Compact compact(Target, py::handle k_pages, py::handle v_pages, py::handle src_slots,
                py::handle dst_slots);
Attention attention(Target, py::handle out, py::handle lse, py::handle q, py::handle k_pages,
                    py::handle v_pages, py::handle page_table, py::handle kv_lens,
                    py::handle kv_starts, py::handle rows, std::optional<float> scale, int window,
                    std::optional<std::array<int, 4>> sparsity, py::handle sinks);
Attention capped_attention(Target, py::handle out, py::handle q, py::handle k_pages,
                           py::handle v_pages, py::handle page_table, py::handle kv_lens,
                           py::handle rows, float scale, int window, float score_cap);
Norm norm(Target, py::handle out, py::handle x, py::handle residual, py::handle weight,
          py::handle bias, float eps, bool centered, float residual_scale);
Activate activate(Target, py::handle out, py::handle x, const std::string& kind, float limit,
                  py::handle up);
Linear linear(Target, py::handle out, py::handle x, py::handle weights, py::handle bias);
Linear add_linear(Target, py::handle out, py::handle x, py::handle weights, py::handle bias,
                  py::handle mask);
Linear expert_linear(Target, py::handle out, py::handle x, py::handle weights, py::handle bias,
                     py::handle experts, int n_experts);
LookUp look_up(Target, py::handle out, py::handle weights, py::handle ids, float scale);
Route route(Target, py::handle experts, py::handle weights, py::handle scores,
            const std::string& kind, float jitter);
Mix mix(Target, py::handle out, py::handle x, py::handle weights);
Convolve convolve(Target, py::handle out, py::handle x, py::handle taps, py::handle bias,
                  bool has_silu, py::handle states, int first_cell);
DeltaRule delta_rule(Target, py::handle out, py::handle q, py::handle k, py::handle v,
                     py::handle beta, py::handle dt, py::handle rates, py::handle biases,
                     py::handle states, int first_cell);

}  // namespace kvext::bind
