// The CPU kernels. Each adds its stages to a program. Those that do arithmetic are compiled once
// for each instruction set, and the module picks among the builds at run time.
#pragma once

#include "../kernels.h"
#include "cpu/program.h"

namespace kvext::cpu {

constexpr int kPanelWidth = 32;

struct Linear {
  Heads out, x;
  const void* panels;  // [ceil(n_outputs / kPanelWidth), n_inputs, kPanelWidth]
  Dtype dtype;         // of the panels
  const float* bias;   // [n_outputs], or null
  int n_tokens, n_inputs, n_outputs;
};

enum class InstructionSet { kPortable, kAvx2, kAvx512 };

void add_stages(Program&, const Append&);
void add_stages(Program&, const Compact&);

// Specialised for RopeAppend, Attention, Norm, Activate and Linear.
template <InstructionSet, class Kernel>
void add_vector_stages(Program&, const Kernel&);

}  // namespace kvext::cpu
