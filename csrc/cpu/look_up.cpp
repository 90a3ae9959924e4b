// An embedding look-up: copies rows of a matrix, widened to float32 and scaled.
//   ids  [n_ids]; the row of `out` for an id outside the matrix is left as it is
// Bound by memory: a row is one lane of its panel, so each weight costs a cache line.
#include "cpu/simd/simd.h"

namespace kvext::cpu {
namespace {

// Returns one element as a float. It loads the whole vector around it, because the conversions
// exist only for vectors.
template <class T>
float element(const T* row, int lane) {
  return load(row + lane / kLanes * kLanes)[lane % kLanes];
}

void look_up(const LookUp& l, int64_t index) {
  const int id = l.ids[index], panel = id / kPanelWidth, lane = id % kPanelWidth;
  if (id < 0 || id >= l.n_outputs) return;
  float* out = l.out.at<float>(index);
  if (l.dense) {
    return with_type(l.dtype, [&](auto t) {
      const auto* w = static_cast<const decltype(t)*>(l.dense);
      w += int64_t{panel} * l.n_inputs * kPanelWidth;
      for (int i = 0; i < l.n_inputs; ++i, w += kPanelWidth) out[i] = element(w, lane) * l.scale;
    });
  }
  const Blocks blocks = l.blocks_of(panel);
  const char* records = l.records_of(panel);
  for (int first = 0; first < l.n_inputs; first += kBlockInputs / 2) {
    const int block = first / kBlockInputs, half = first / (kBlockInputs / 2) % 2;
    const auto* words = reinterpret_cast<const uint32_t*>(records + blocks.words(block)) + lane;
    const auto* offsets = reinterpret_cast<const Half*>(records + blocks.offsets(block, half));
    const float offset = blocks.offsets_at ? element(offsets, lane) : 0;
    float scale;
    with_type(blocks.scale_type, [&](auto t) {
      scale =
          element(reinterpret_cast<const decltype(t)*>(records + blocks.scales(block, half)), lane);
    });
    blocks.with_codes([&](auto codes) {
      for (int i = first; i < std::min(l.n_inputs, first + kBlockInputs / 2); ++i) {
        const uint32_t pair = codes.pair([&](int row) { return words[row * kPanelWidth]; },
                                         i % kBlockInputs / 8 * 4 + i % 4);
        const int code = i % 8 < 4 ? pair & 0xffff : pair >> 16;
        out[i] = (code - codes.kZero - offset) * scale * l.scale;
        if (l.input_scales) out[i] *= l.input_scales[i];
      }
    });
  }
}

}  // namespace

template <>
void add_vector_stages<kInstructionSet>(Program& program, const LookUp& l) {
  program.add_items(l.n_ids, l.n_inputs * int64_t{64}, [l](int64_t index) { look_up(l, index); });
}

}  // namespace kvext::cpu
