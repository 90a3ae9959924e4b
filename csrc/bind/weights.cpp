// The arguments of the kernels that read a matrix of weights.
#include "bind/arguments.h"

namespace kvext::bind {
namespace {

// A dense tensor, or a tuple: the narrow blocks, the wide ones, and the input scales or None.
// Without a number of outputs, it has as many as are stored.
Weights weights_of(Target target, py::handle stored, int64_t n_outputs, int n_inputs) {
  if (n_inputs == 0) refuse("the weights have no inputs");
  Weights w{};
  w.n_inputs = n_inputs;
  const int64_t n_panels = n_outputs == kAny ? kAny : ceil_div(n_outputs, kPanelWidth);
  int64_t n_stored;
  if (py::isinstance<py::tuple>(stored)) {
    const auto [narrow, wide, scales] = stored.cast<std::array<py::object, 3>>();
    w.narrow = blocks(target, narrow, "narrow", kAny, n_inputs);
    const int64_t n_left = n_panels == kAny ? kAny : n_panels - w.narrow.n_panels;
    if (n_panels != kAny && n_left < 0) refuse("narrow has more panels than out has outputs for");
    w.wide = blocks(target, wide, "wide", n_left, n_inputs);
    w.input_scales = floats_or_null(target, scales, "input_scales", {n_inputs}, "[n_inputs]");
    if (w.input_scales) Tensor(scales, "input_scales", target).aligned();
    n_stored = (int64_t{w.narrow.n_panels} + w.wide.n_panels) * kPanelWidth;
  } else {
    const Tensor dense(stored, "weights", target);
    if (target.device == kHost) {
      dense.shaped({n_panels, n_inputs, kPanelWidth}, "[n_panels, n_inputs, panel_width]");
    } else {
      dense.shaped({n_outputs, w.padded_inputs()}, "[n_outputs, padded_inputs]");
    }
    w.dense = dense.floating().contiguous().aligned().data, w.dtype = dense.dtype;
    n_stored = dense.shape[0] * (target.device == kHost ? kPanelWidth : 1);
  }
  w.n_outputs = n_outputs == kAny ? n_stored : n_outputs;
  return w;
}

}  // namespace

Blocks blocks(Target target, py::handle tensor, const char* name, int64_t n_panels, int n_inputs) {
  const Tensor records(tensor, name, target);
  records.typed({Dtype::kInt32});
  records.shaped({n_panels, ceil_div(n_inputs, kBlockInputs), kAny}, "[n_panels, n_blocks, words]");
  const int64_t bytes = records.contiguous().shape[2] * 4;
  if (bytes != kWideRecordBytes && bytes != kNarrowRecordBytes && bytes != kExportedRecordBytes) {
    refuse(std::string(name) + " has records of an unknown size");
  }
  return {records.aligned().data, records.size(0), records.size(1), int(bytes)};
}

Linear linear(Target target, py::handle result, py::handle input, py::handle weights,
              py::handle bias) {
  const Tensor out(result, "out", target), x(input, "x", target);
  x.floating().shaped({kAny, kAny}, "[n_tokens, n_inputs]").last_axis_contiguous();
  out.typed({x.dtype, Dtype::kFloat32}).shaped({x.size(0), kAny}, "[n_tokens, n_outputs]");
  const Weights w = weights_of(target, weights, out.size(1), x.size(1));
  if (w.dense && target.device != kHost) x.typed({w.dtype});
  return {w, out.last_axis_contiguous().writable().heads(), x.heads(),
          floats_or_null(target, bias, "bias", {out.size(1)}, "[n_outputs]"), x.size(0)};
}

Linear add_linear(Target target, py::handle out, py::handle x, py::handle weights,
                  py::handle bias) {
  Linear l = linear(target, out, x, weights, bias);
  l.adds = true;
  return l;
}

LookUp look_up(Target target, py::handle result, py::handle weights, py::handle indices,
               float scale) {
  const Tensor out(result, "out", target), ids(indices, "ids", target);
  out.floating().shaped({kAny, kAny}, "[n_ids, n_inputs]").last_axis_contiguous().writable();
  ids.typed({Dtype::kInt32}).shaped({out.size(0)}, "[n_ids]").contiguous();
  return {weights_of(target, weights, kAny, out.size(1)), out.heads(), ids.as<int32_t>(),
          out.size(0), scale};
}

}  // namespace kvext::bind
