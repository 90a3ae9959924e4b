// The one place where a torch tensor becomes a pointer, and is checked. Torch is not linked:
// everything is read through the tensor's Python attributes.
#pragma once

#include <pybind11/pybind11.h>

#include <initializer_list>
#include <string>
#include <vector>

#include "paged.h"

namespace kvext::bind {

namespace py = pybind11;

constexpr int64_t kAny = -1;
constexpr int kHost = -1;

// What a back end requires of every tensor.
struct Target {
  int device;     // kHost, or a CUDA device's index
  int alignment;  // of vectors of K, V or Q, in bytes
};

// Raises kvext's error for a bad value.
[[noreturn]] void refuse(const std::string& message);

// Converts a torch.dtype. For a type that no kernel takes, it returns a value past Dtype's last.
Dtype dtype_of(py::handle type);

// A torch tensor's address, type, shape and strides.
struct Tensor {
  Tensor(py::handle tensor, const char* name, Target target);

  // Each of these checks one property, and raises an error that names the tensor if it fails.
  const Tensor& shaped(const std::vector<int64_t>& sizes, const char* axes) const;
  const Tensor& typed(std::initializer_list<Dtype> allowed) const;
  const Tensor& floating() const;
  const Tensor& contiguous() const;
  const Tensor& last_axis_contiguous() const;
  const Tensor& aligned() const;
  const Tensor& writable() const;

  int size(int axis) const { return static_cast<int>(shape[axis]); }
  int64_t byte_stride(int axis) const { return strides[axis] * size_of(dtype); }
  Heads heads() const;  // for a tensor of [n_tokens, n_heads, width] or [n_tokens, width]

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  const char* name;
  Target target;
  char* data;
  Dtype dtype;
  std::vector<int64_t> shape, strides;

 private:
  std::string dtype_name_;  // only for a type that no kernel takes
};

}  // namespace kvext::bind
