// The CPU kernels. Each adds its stages to a program. Those that do arithmetic are compiled once
// for each instruction set, and the module picks among the builds at run time.
#pragma once

#include "../kernels.h"
#include "cpu/program.h"

namespace kvext::cpu {

constexpr int kPanelWidth = 32, kBlockInputs = 32;
constexpr int kWideRecordBytes = 1088, kNarrowRecordBytes = 576, kExportedRecordBytes = 640;

// out [n_tokens, n_outputs] = x [n_tokens, n_inputs] W^T + bias
struct Product {
  Heads out, x;
  const float* bias;  // [n_outputs], or null
  int n_tokens, n_inputs, n_outputs;
};

struct Linear : Product {
  const void* panels;  // [ceil(n_outputs / kPanelWidth), n_inputs, kPanelWidth]
  Dtype dtype;         // of the panels
};

// [n_panels, n_blocks] of the records that blocks.h describes.
struct Blocks {
  void* data;
  int n_panels, n_blocks, record_bytes;
};

struct BlockLinear : Product {
  Blocks narrow, wide;        // the first panels, and the rest
  const float* input_scales;  // [n_inputs], or null
};

struct Quantize {
  Blocks blocks;
  const void* panels;
  Dtype dtype;
  const float* input_scales;
  int n_inputs;
};

// Only BlockLinear is built for the two with VNNI.
enum class InstructionSet { kPortable, kAvx2, kAvx2Vnni, kAvx512, kAvx512Vnni };

void add_stages(Program&, const Append&);
void add_stages(Program&, const Compact&);

// Specialised for RopeAppend, Attention, Norm, Activate, Linear, BlockLinear and Quantize.
template <InstructionSet, class Kernel>
void add_vector_stages(Program&, const Kernel&);

}  // namespace kvext::cpu
