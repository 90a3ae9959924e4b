// On the CPU, indices can be read before a kernel runs, so a bad one can raise, naming itself,
// with nothing changed. The kernels guard their own accesses all the same.
#pragma once

#include "cpu/kernels.h"

namespace kvext::cpu {

void check_indices(const Append&);
void check_indices(const Compact&);
void check_indices(const Attention&);

template <class Kernel>
void check_indices(const Kernel&) {}

}  // namespace kvext::cpu
