// The checked descriptions of the kernels that only the CPU has.
#pragma once

#include "bind/tensor.h"
#include "cpu/kernels.h"

namespace kvext::cpu {

namespace py = pybind11;

Linear linear(bind::Target, py::handle out, py::handle x, py::handle panels, py::handle bias);
BlockLinear block_linear(bind::Target, py::handle out, py::handle x, py::handle narrow,
                         py::handle wide, py::handle input_scales, py::handle bias);
Quantize quantize(bind::Target, py::handle blocks, py::handle panels, py::handle input_scales);

}  // namespace kvext::cpu
