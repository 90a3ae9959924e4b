#include "cpu/arguments.h"

#include "bind/arguments.h"

namespace kvext::cpu {
namespace {

using bind::kAny;
using bind::Target;
using bind::Tensor;

constexpr const char* kPanelAxes = "[n_panels, n_inputs, panel_width]";

Product product(Target target, py::handle result, py::handle input, py::handle bias) {
  const Tensor out(result, "out", target), x(input, "x", target);
  x.typed({Dtype::kFloat32}).shaped({kAny, kAny}, "[n_tokens, n_inputs]");
  out.typed({Dtype::kFloat32}).shaped({x.size(0), kAny}, "[n_tokens, n_outputs]");
  if (x.size(1) == 0) bind::refuse("x has no inputs");
  return {out.last_axis_contiguous().writable().heads(),
          x.last_axis_contiguous().heads(),
          bind::floats_or_null(target, bias, "bias", {out.size(1)}, "[n_outputs]"),
          x.size(0),
          x.size(1),
          out.size(1)};
}

Blocks blocks(Target target, py::handle tensor, const char* name, int64_t n_panels, int n_inputs) {
  const Tensor records(tensor, name, target);
  records.typed({Dtype::kInt32});
  records.shaped({n_panels, ceil_div(n_inputs, kBlockInputs), kAny}, "[n_panels, n_blocks, words]");
  const int64_t bytes = records.contiguous().shape[2] * 4;
  if (bytes != kWideRecordBytes && bytes != kNarrowRecordBytes && bytes != kExportedRecordBytes) {
    bind::refuse(std::string(name) + " has records of an unknown size");
  }
  return {records.data, records.size(0), records.size(1), int(bytes)};
}

}  // namespace

Linear linear(Target target, py::handle out, py::handle x, py::handle weight, py::handle bias) {
  const Product p = product(target, out, x, bias);
  const Tensor panels(weight, "panels", target);
  panels.floating().shaped({ceil_div(p.n_outputs, kPanelWidth), p.n_inputs, kPanelWidth},
                           kPanelAxes);
  return {p, panels.contiguous().data, panels.dtype};
}

BlockLinear block_linear(Target target, py::handle out, py::handle x, py::handle narrow,
                         py::handle wide, py::handle input_scales, py::handle bias) {
  const Product p = product(target, out, x, bias);
  const Blocks first = blocks(target, narrow, "narrow", kAny, p.n_inputs);
  const int64_t n_left = ceil_div(p.n_outputs, kPanelWidth) - first.n_panels;
  if (n_left < 0) bind::refuse("narrow has more panels than out has outputs for");
  return {p, first, blocks(target, wide, "wide", n_left, p.n_inputs),
          bind::floats_or_null(target, input_scales, "input_scales", {p.n_inputs}, "[n_inputs]")};
}

Quantize quantize(Target target, py::handle records, py::handle weight, py::handle input_scales) {
  const Tensor panels(weight, "panels", target), scales(input_scales, "input_scales", target);
  const int n_inputs = panels.floating().shaped({kAny, kAny, kPanelWidth}, kPanelAxes).size(1);
  scales.typed({Dtype::kFloat32}).shaped({n_inputs}, "[n_inputs]");
  return {blocks(target, records, "blocks", panels.size(0), n_inputs), panels.contiguous().data,
          panels.dtype, scales.contiguous().as<float>(), n_inputs};
}

}  // namespace kvext::cpu
