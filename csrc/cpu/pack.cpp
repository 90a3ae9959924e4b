// Lays a checkpoint's matrix out in panels, as a model loads: either its dense weights, or the
// codes of an already quantised file, which go into the words of blocks (see blocks.h).
//   codes  [n_outputs, n_blocks, 32] bytes
// Dense weights are bound by memory, and codes by arithmetic, which is scalar.
#include <cstring>

#include "cpu/transpose.h"

namespace kvext::cpu {
namespace {

// Returns the codes in four bytes, packed end to end.
template <int kBits>
uint32_t squeezed(const uint8_t* codes) {
  uint32_t four;
  std::memcpy(&four, codes, sizeof four);
  four &= ((1u << kBits) - 1) * 0x01010101u;
  four = (four & 0x00ff00ff) | (four >> 8 & 0x00ff00ff) << kBits;
  return (four & 0xffff) | four >> 16 << 2 * kBits;
}

template <int kBits>
void pack_block(const uint8_t* codes, uint32_t* words) {
  uint64_t low = 0, high = 0;
  int n_held = 0;
#pragma GCC unroll 4
  for (int input = 0; input < kBlockInputs; input += 8) {
    low |= uint64_t{squeezed<kBits>(codes + input)} << n_held;
    high |= uint64_t{squeezed<kBits>(codes + input + 4)} << n_held;
    for (n_held += 4 * kBits; n_held >= 16; n_held -= 16, words += kPanelWidth) {
      *words = uint32_t((low & 0xffff) | high << 16);
      low >>= 16, high >>= 16;
    }
  }
}

template <class T>
void fill_panel(const FillPanels& f, int64_t panel) {
  T* to = reinterpret_cast<T*>(f.panels) + panel * f.n_inputs * kPanelWidth;
  for (int first = 0; first < f.n_inputs; first += kBlockInputs) {
    prefetch_next_panel<T>(f, panel, first);
    transpose_block(to + int64_t{first} * kPanelWidth, f, panel, first);
  }
}

}  // namespace

void add_stages(Program& program, const FillPanels& f) {
  program.add(ceil_div(f.n_outputs, kPanelWidth), [f](int64_t panel) {
    size_of(f.weights.dtype) == 2 ? fill_panel<uint16_t>(f, panel) : fill_panel<uint32_t>(f, panel);
  });
}

void add_stages(Program& program, const Pack& p) {
  program.add(p.blocks.n_panels, [p](int64_t panel) {
    const int64_t first = panel * kPanelWidth;
    p.blocks.with_codes([&](auto codes) {
      for (int block = 0; block < p.n_blocks; ++block) {
        auto* words = reinterpret_cast<uint32_t*>(p.blocks.panel(panel) + p.blocks.words(block));
        for (int lane = 0; lane < kPanelWidth && first + lane < p.n_outputs; ++lane) {
          const int64_t index = (first + lane) * p.n_blocks + block;
          pack_block<codes.kBits>(p.codes + index * kBlockInputs, words + lane);
        }
      }
    });
  });
}

}  // namespace kvext::cpu
