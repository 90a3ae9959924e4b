// The CPU kernels. Each adds its stages to a program. Those that do arithmetic are compiled once
// for each instruction set, and the module picks among the builds at run time.
#pragma once

#include "../kernels.h"
#include "cpu/program.h"
#include "cpu/system.h"

namespace kvext::cpu {

// A Linear whose weights are quantised. It has a type of its own because it is also built for VNNI.
struct BlockLinear : Linear {};

// A matrix as checkpoints store it, with each output's weights end to end.
struct Rows {
  Heads weights;  // [n_outputs, n_inputs]
  int n_outputs, n_inputs;
};

struct FillPanels : Rows {
  char* panels;  // [n_panels, n_inputs, 32]
};

struct SumSquares : Rows {
  float* sums;  // [n_inputs]
};

struct Quantize : Rows {
  Blocks blocks;
  const float* input_scales;
};

struct Pack {
  Blocks blocks;
  const uint8_t* codes;
  int n_outputs, n_blocks;
};

void add_stages(Program&, const Append&);
void add_stages(Program&, const Compact&);
void add_stages(Program&, const FillPanels&);
void add_stages(Program&, const Pack&);

// Specialised for each of the other kernels.
template <InstructionSet, class Kernel>
void add_vector_stages(Program&, const Kernel&);

}  // namespace kvext::cpu
