// The arguments of the kernels for experts and for recurrent layers.
#include "bind/arguments.h"

namespace kvext::bind {
namespace {

// `states` is a tuple of four tensors: the pages, the table, the runs and the targets.
Recurrence recurrence_of(Target target, py::handle states, int n_tokens, int first_cell,
                         int64_t n_cells) {
  const auto parts = states.cast<std::array<py::object, 4>>();
  const Tensor pages(parts[0], "pages", target), table(parts[1], "table", target);
  const Tensor runs(parts[2], "runs", target), targets(parts[3], "targets", target);
  pages.typed({Dtype::kFloat32}).shaped({kAny, kAny, kCell}, "[n_pages, cells, 16]").contiguous();
  table.typed({Dtype::kInt32}).shaped({kAny, kAny}, "[n_snapshots, n_pages]").contiguous();
  runs.typed({Dtype::kInt32}).shaped({kAny, 3}, "[n_runs, 3]").contiguous();
  targets.typed({Dtype::kInt32}).shaped({n_tokens}, "[n_tokens]").contiguous();
  const int64_t room = std::min<int64_t>(table.shape[1] * pages.shape[1], INT32_MAX);
  if (first_cell < 0 || first_cell + n_cells > room) {
    refuse("the layer's state ends at cell " + std::to_string(first_cell + n_cells) +
           ", but a snapshot has " + std::to_string(room));
  }
  return {pages.as<float>(),
          table.as<int32_t>(),
          runs.as<Recurrence::Run>(),
          targets.as<int32_t>(),
          pages.size(0),
          pages.size(1),
          table.size(0),
          table.size(1),
          runs.size(0),
          n_tokens,
          first_cell};
}

const float* floats(Target target, py::handle tensor, const char* name,
                    const std::vector<int64_t>& shape, const char* axes) {
  if (tensor.is_none()) refuse(std::string(name) + " is missing");
  return floats_or_null(target, tensor, name, shape, axes);
}

}  // namespace

Route route(Target target, py::handle chosen, py::handle weights, py::handle input,
            const std::string& name, float jitter) {
  const Tensor experts(chosen, "experts", target), scores(input, "scores", target);
  scores.typed({Dtype::kFloat32}).shaped({kAny, kAny}, "[n_tokens, n_experts]").contiguous();
  const char* axes = "[n_tokens, n_chosen]";
  experts.typed({Dtype::kInt32}).shaped({scores.size(0), kAny}, axes).contiguous();
  if (experts.size(1) > scores.size(1)) refuse("more experts are chosen than there are");
  return {scores.as<float>(),
          experts.as<int32_t>(),
          const_cast<float*>(floats(target, weights, "weights", experts.shape, axes)),
          scores.size(0),
          scores.size(1),
          experts.size(1),
          named<Routing>("routing", name, {"softmax", "softmax_of_chosen", "sparse_mixer"}),
          jitter};
}

Mix mix(Target target, py::handle result, py::handle input, py::handle weights) {
  const Tensor out(result, "out", target), x(input, "x", target);
  x.floating().shaped({kAny, kAny, kAny}, "[n_tokens, n_chosen, width]").last_axis_contiguous();
  out.typed({x.dtype}).shaped({x.size(0), x.size(2)}, "[n_tokens, width]").last_axis_contiguous();
  return {out.writable().heads(),
          x.heads(),
          floats(target, weights, "weights", {x.size(0), x.size(1)}, "[n_tokens, n_chosen]"),
          x.size(0),
          x.size(1),
          x.size(2)};
}

Convolve convolve(Target target, py::handle result, py::handle input, py::handle taps,
                  py::handle bias, bool has_silu, py::handle states, int first_cell) {
  const Tensor out(result, "out", target), x(input, "x", target);
  x.floating().shaped({kAny, kAny}, "[n_tokens, width]").last_axis_contiguous();
  out.typed({x.dtype}).shaped(x.shape, "[n_tokens, width]").last_axis_contiguous().writable();
  const int width = x.size(1);
  return {
      recurrence_of(target, states, x.size(0), first_cell, ceil_div(width, kCell) * (kTaps - 1)),
      out.heads(),
      x.heads(),
      floats(target, taps, "taps", {kTaps, width}, "[4, width]"),
      floats_or_null(target, bias, "bias", {width}, "[width]"),
      width,
      has_silu};
}

DeltaRule delta_rule(Target target, py::handle result, py::handle queries, py::handle keys,
                     py::handle values, py::handle beta, py::handle dt, py::handle rates,
                     py::handle biases, py::handle states, int first_cell) {
  const Tensor v(values, "v", target), k(keys, "k", target);
  const char* axes = "[n_tokens, n_heads, width]";
  v.floating().shaped({kAny, kAny, kAny}, axes).last_axis_contiguous();
  const int n_tokens = v.size(0), n_heads = v.size(1);
  k.typed({v.dtype}).shaped({n_tokens, kAny, kAny}, axes).last_axis_contiguous();
  if (!k.size(1) || n_heads % k.size(1) || k.size(2) > kMostKeyDim) {
    refuse("v must have a multiple of k's heads, and k a width of at most 128");
  }
  const auto like = [&](py::handle tensor, const char* name, const std::vector<int64_t>& shape) {
    return Tensor(tensor, name, target)
        .typed({v.dtype})
        .shaped(shape, axes)
        .last_axis_contiguous()
        .heads();
  };
  const int64_t n_cells = n_heads * ceil_div(v.size(2), kCell) * k.size(2);
  return {recurrence_of(target, states, n_tokens, first_cell, n_cells),
          like(result, "out", v.shape),
          like(queries, "q", k.shape),
          k.heads(),
          v.heads(),
          like(beta, "beta", {n_tokens, n_heads}),
          like(dt, "dt", {n_tokens, n_heads}),
          floats(target, rates, "rates", {n_heads}, "[n_heads]"),
          floats(target, biases, "biases", {n_heads}, "[n_heads]"),
          n_heads,
          k.size(1),
          k.size(2),
          v.size(2)};
}

}  // namespace kvext::bind
