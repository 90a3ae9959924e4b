// On the CPU, indices can be read before a kernel runs. So a bad index raises an error that names
// it, before anything has changed. The kernels still guard their own accesses.
#pragma once

#include "cpu/kernels.h"

namespace kvext::cpu {

void check_indices(const Append&);
void check_indices(const Compact&);
void check_indices(const Attention&);

template <class Kernel>
void check_indices(const Kernel&) {}

}  // namespace kvext::cpu
