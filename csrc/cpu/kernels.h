// The CPU kernels. Each adds its stages to a program. Those that do arithmetic are compiled once
// for each instruction set, and the module picks among the builds at run time.
#pragma once

#include "../kernels.h"
#include "cpu/program.h"
#include "cpu/system.h"

namespace kvext::cpu {

// A Linear whose weights are quantised. It has a type of its own because it is also built for VNNI.
struct BlockLinear : Linear {};

struct Quantize {
  Blocks blocks;
  const void* panels;
  Dtype dtype;
  const float* input_scales;
  int n_inputs;
};

struct Pack {
  Blocks blocks;
  const uint8_t* codes;
  int n_outputs, n_blocks;
};

void add_stages(Program&, const Append&);
void add_stages(Program&, const Compact&);
void add_stages(Program&, const Pack&);

// Specialised for each of the other kernels.
template <InstructionSet, class Kernel>
void add_vector_stages(Program&, const Kernel&);

}  // namespace kvext::cpu
