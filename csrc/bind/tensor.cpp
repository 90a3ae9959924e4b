#include "bind/tensor.h"

#include <algorithm>
#include <limits>

namespace kvext::bind {
namespace {

constexpr const char* kDtypeNames[] = {"float32", "float16", "bfloat16", "int32", "int8"};

struct Torch {
  py::module_ module = py::module_::import("torch");
  py::object tensor = module.attr("Tensor");
  py::object dtypes[5] = {module.attr(kDtypeNames[0]), module.attr(kDtypeNames[1]),
                          module.attr(kDtypeNames[2]), module.attr(kDtypeNames[3]),
                          module.attr(kDtypeNames[4])};
  py::str data_ptr = "data_ptr", dtype = "dtype", shape = "shape", stride = "stride";
  py::str is_cpu = "is_cpu", is_cuda = "is_cuda", get_device = "get_device";
  py::str is_sparse = "is_sparse";
};

const Torch& torch() {
  static py::gil_safe_call_once_and_store<Torch> once;
  return once.call_once_and_store_result([] { return Torch(); }).get_stored();
}

std::vector<int64_t> integers(py::handle tuple) {
  std::vector<int64_t> values;
  values.reserve(py::len(tuple));
  for (py::handle value : tuple) values.push_back(value.cast<int64_t>());
  return values;
}

std::string listed(const std::vector<int64_t>& values) {
  std::string text;
  for (int64_t value : values) {
    text += (text.empty() ? "" : ", ") + (value == kAny ? "any" : std::to_string(value));
  }
  return "[" + text + "]";
}

std::string text_of(py::handle object) { return py::str(object); }

}  // namespace

void refuse(const std::string& message) {
  py::set_error(py::module_::import("kvext.errors").attr("InputError"), message.c_str());
  throw py::error_already_set();
}

Dtype dtype_of(py::handle type) {
  const auto& all = torch().dtypes;
  const auto is_it = [&](const py::object& other) { return other.is(type); };
  return static_cast<Dtype>(std::find_if(std::begin(all), std::end(all), is_it) - std::begin(all));
}

Tensor::Tensor(py::handle tensor, const char* name, Target target) : name(name), target(target) {
  const Torch& t = torch();
  if (!py::isinstance(tensor, t.tensor)) {
    throw py::type_error(std::string(name) + " must be a torch.Tensor, not " +
                         text_of(py::type::handle_of(tensor).attr("__name__")));
  }
  if (tensor.attr(t.is_sparse).cast<bool>()) {
    throw py::type_error(std::string(name) + " must be dense, not sparse");
  }
  const bool on_host = target.device == kHost;
  if (!tensor.attr(on_host ? t.is_cpu : t.is_cuda).cast<bool>() ||
      (!on_host && tensor.attr(t.get_device)().cast<int>() != target.device)) {
    refuse(std::string(name) + " is on " + text_of(tensor.attr("device")) + ", but must be on " +
           (on_host ? "cpu" : "cuda:" + std::to_string(target.device)) + " with the pages");
  }
  const py::object type = tensor.attr(t.dtype);
  dtype = dtype_of(type);
  if (dtype > Dtype::kInt8) dtype_name_ = text_of(type);
  shape = integers(tensor.attr(t.shape));
  strides = integers(tensor.attr(t.stride)());
  data = reinterpret_cast<char*>(tensor.attr(t.data_ptr)().cast<std::uintptr_t>());
  for (int64_t size : shape) {
    if (size > std::numeric_limits<int>::max()) {
      refuse(std::string(name) + " has shape " + listed(shape) + ": an axis must be under 2^31");
    }
  }
}

const Tensor& Tensor::shaped(const std::vector<int64_t>& sizes, const char* axes) const {
  const auto fits = [](int64_t size, int64_t wanted) { return wanted == kAny || size == wanted; };
  if (!std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end(), fits)) {
    refuse(std::string(name) + " has shape " + listed(shape) + ", but must be " + axes + " = " +
           listed(sizes));
  }
  return *this;
}

const Tensor& Tensor::typed(std::initializer_list<Dtype> allowed) const {
  if (std::find(allowed.begin(), allowed.end(), dtype) != allowed.end()) return *this;
  const auto named = [](Dtype type) { return "torch." + std::string(kDtypeNames[int(type)]); };
  std::string names;
  for (Dtype type : allowed) {
    if (names.find(named(type)) == names.npos) names += (names.empty() ? "" : " or ") + named(type);
  }
  throw py::type_error(std::string(name) + " must be " + names + ", not " +
                       (dtype_name_.empty() ? named(dtype) : dtype_name_));
}

const Tensor& Tensor::floating() const {
  return typed({Dtype::kFloat32, Dtype::kFloat16, Dtype::kBFloat16});
}

const Tensor& Tensor::contiguous() const {
  if (std::count(shape.begin(), shape.end(), 0)) return *this;
  int64_t dense = 1;
  for (int axis = int(shape.size()) - 1; axis >= 0; dense *= shape[axis--]) {
    if (shape[axis] > 1 && strides[axis] != dense) {
      refuse(std::string(name) + " has strides " + listed(strides) + ", but must be contiguous");
    }
  }
  return *this;
}

const Tensor& Tensor::last_axis_contiguous() const {
  if (shape.back() > 1 && strides.back() != 1 && !std::count(shape.begin(), shape.end(), 0)) {
    refuse(std::string(name) + " has strides " + listed(strides) + ", but the last must be 1");
  }
  return *this;
}

const Tensor& Tensor::aligned() const {
  last_axis_contiguous();
  int64_t bits = reinterpret_cast<std::intptr_t>(data);
  for (int axis = 0; axis + 1 < int(shape.size()); ++axis) {
    if (shape[axis] > 1) bits |= byte_stride(axis);
  }
  // Int8 is read eight elements at a time.
  const int alignment = dtype == Dtype::kInt8 ? std::min(target.alignment, 8) : target.alignment;
  if (bits % alignment != 0) {
    refuse(std::string(name) + " has strides " + listed(strides) +
           ", but each head must start at a multiple of " + std::to_string(alignment) +
           " bytes: pass a clone()");
  }
  return *this;
}

const Tensor& Tensor::writable() const {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && strides[axis] == 0) {
      refuse(std::string(name) + " has strides " + listed(strides) +
             ": an expanded tensor cannot be written to");
    }
  }
  return *this;
}

Heads Tensor::heads() const {
  return {data, byte_stride(0), shape.size() == 3 ? byte_stride(1) : 0, dtype};
}

}  // namespace kvext::bind
