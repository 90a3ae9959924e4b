// The arguments of the kernels that read a matrix of weights.
#include "bind/arguments.h"

namespace kvext::bind {
namespace {

// `stored` is either a dense tensor or a tuple of three: the first panels' blocks, the other
// panels' blocks, and the input scales or None. If `n_outputs` is kAny, the matrix has as many
// outputs as are stored.
Weights weights_of(Target target, py::handle stored, int64_t n_outputs, int n_inputs) {
  if (n_inputs == 0) refuse("the weights have no inputs");
  Weights w{};
  w.n_inputs = n_inputs;
  const int64_t n_panels = n_outputs == kAny ? kAny : ceil_div(n_outputs, kPanelWidth);
  int64_t n_stored;
  if (py::isinstance<py::tuple>(stored)) {
    const auto [first, rest, scales] = stored.cast<std::array<py::object, 3>>();
    w.first = blocks(target, first, "first", kAny, n_inputs);
    const int64_t n_left = n_panels == kAny ? kAny : n_panels - w.first.n_panels;
    if (n_panels != kAny && n_left < 0) refuse("first has more panels than out has outputs for");
    w.rest = blocks(target, rest, "rest", n_left, n_inputs);
    w.input_scales = floats_or_null(target, scales, "input_scales", {n_inputs}, "[n_inputs]");
    if (w.input_scales) Tensor(scales, "input_scales", target).aligned();
    n_stored = (int64_t{w.first.n_panels} + w.rest.n_panels) * kPanelWidth;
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

// `stored` is a pair of the records' tensor and their format. The format is the bits of a code, the
// group size, the scales' type, whether there are offsets, and whether the codes are MXFP4's.
Blocks blocks(Target target, py::handle stored, const char* name, int64_t n_panels, int n_inputs) {
  using Format = std::tuple<int, int, py::object, bool, bool>;
  const auto [tensor, format] = stored.cast<std::pair<py::object, Format>>();
  const auto& [bits, group, scale_type, has_offsets, is_float] = format;
  // Half a block of 5-bit codes would end inside a word.
  if ((bits != 4 && bits != 5 && bits != 6 && bits != 8) || group < (bits == 5 ? 32 : 16) ||
      group > 256 || group & (group - 1) || dtype_of(scale_type) >= Dtype::kInt32 ||
      (is_float && (bits != 4 || group != 32 || has_offsets))) {
    refuse(std::string(name) + " has an unknown format");
  }
  Blocks b{};
  b.bits = bits, b.scale_type = dtype_of(scale_type), b.is_halved = group < kBlockInputs;
  b.is_float = is_float;
  while (kBlockInputs << b.record_shift < group) ++b.record_shift;
  const int n_scales = (1 + b.is_halved) * kPanelWidth;
  b.words_at = n_scales * size_of(b.scale_type);
  if (has_offsets) b.offsets_at = b.words_at, b.words_at += n_scales * 2;
  b.record_bytes = b.words_at + (bits * kRowBytes << b.record_shift);
  const int64_t n_blocks = ceil_div(n_inputs, kBlockInputs);
  b.panel_bytes =
      ceil_div(n_blocks, 1 << b.record_shift) * b.words_at + n_blocks * bits * kRowBytes;
  if (b.panel_bytes > INT32_MAX) refuse(std::string(name) + " has too many inputs");

  const Tensor records(tensor, name, target);
  records.typed({Dtype::kInt32}).shaped({n_panels, b.panel_bytes / 4}, "[n_panels, words]");
  b.data = records.contiguous().aligned().data, b.n_panels = records.size(0);
  return b;
}

Linear linear(Target target, py::handle result, py::handle input, py::handle weights,
              py::handle bias) {
  const Tensor out(result, "out", target), x(input, "x", target);
  x.floating().shaped({kAny, kAny}, "[n_tokens, n_inputs]").last_axis_contiguous();
  out.typed({x.dtype, Dtype::kFloat32}).shaped({x.size(0), kAny}, "[n_tokens, n_outputs]");
  const Weights w = weights_of(target, weights, out.size(1), x.size(1));
  if (w.dense && target.device != kHost) x.typed({w.dtype, Dtype::kFloat32});
  return {w, out.last_axis_contiguous().writable().heads(), x.heads(),
          floats_or_null(target, bias, "bias", {out.size(1)}, "[n_outputs]"), x.size(0)};
}

Linear add_linear(Target target, py::handle out, py::handle x, py::handle weights, py::handle bias,
                  py::handle mask) {
  Linear l = linear(target, out, x, weights, bias);
  l.adds = true;
  if (mask.is_none()) return l;
  const Tensor flags(mask, "mask", target);
  l.mask =
      flags.typed({Dtype::kInt32}).shaped({l.n_tokens}, "[n_tokens]").contiguous().as<int32_t>();
  return l;
}

// `chosen` is [n_tokens, n_chosen]. `out` has a row for each choice, and `x` has a row either for
// each choice or for each token.
Linear expert_linear(Target target, py::handle result, py::handle input, py::handle weights,
                     py::handle bias, py::handle chosen, int n_experts) {
  const Tensor out(result, "out", target), x(input, "x", target),
      experts(chosen, "experts", target);
  x.floating().shaped({kAny, kAny}, "[n_tokens, n_inputs]").last_axis_contiguous();
  experts.typed({Dtype::kInt32}).shaped({kAny, kAny}, "[n_tokens, n_chosen]").contiguous();
  const int64_t n_choices = experts.shape[0] * experts.shape[1];
  out.typed({x.dtype}).shaped({n_choices, kAny}, "[n_choices, n_outputs]").last_axis_contiguous();
  const int64_t n_stored = ceil_div(out.size(1), kPanelWidth) * kPanelWidth * n_experts;
  if (n_experts < 1 || n_stored > INT32_MAX || !n_choices || !x.size(0) ||
      out.size(0) % x.size(0)) {
    refuse("out must have as many rows for each of x's, and there must be experts");
  }
  Weights w = weights_of(target, weights, n_stored, x.size(1));
  if (w.dense && target.device != kHost) x.typed({w.dtype, Dtype::kFloat32});
  w.n_outputs = out.size(1);
  const float* biases = floats_or_null(target, bias, "bias", {n_stored}, "[n_stored]");
  return {w,
          out.writable().heads(),
          x.heads(),
          biases,
          out.size(0),
          false,
          experts.as<int32_t>(),
          n_experts,
          out.size(0) / x.size(0),
          experts.size(1)};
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
