// The recurrent layers' kernels, in float32: a causal convolution and the gated delta rule. A task
// holds a small part of one row's state in L1 and updates it for each of the row's tokens, so a
// prefill gives exactly the state that single steps give.
// With one token they are bound by the memory traffic of the state, and with many by arithmetic.
#include <cmath>

#include "cpu/simd/simd.h"

namespace kvext::cpu {
namespace {

constexpr int kCellVectors = kCell / kLanes;
constexpr int kTaskCells = 16;  // of a convolution's channels

struct Cell {
  Vec part[kCellVectors];

  static Cell of(const float* values, int n) {
    Cell cell{};
    for (int h = 0; h < kCellVectors && h * kLanes < n; ++h) {
      cell.part[h] = load(values + h * kLanes, n - h * kLanes);
    }
    return cell;
  }

  void put(float* values, int n) const {
    for (int h = 0; h < kCellVectors && h * kLanes < n; ++h) {
      store(values + h * kLanes, part[h], n - h * kLanes);
    }
  }
};

// Calls copy(stored, own, bytes) for each run of those cells that lies within one page.
template <class Copy>
void for_each_page(const Recurrence& r, int snapshot, int first, int count, Cell* own, Copy copy) {
  for (int i = 0, n; snapshot >= 0 && i < count; i += n) {
    n = std::min(count - i, r.page_cells - (r.first_cell + first + i) % r.page_cells);
    if (float* stored = r.cell(snapshot, first + i)) copy(stored, own + i, n * sizeof(Cell));
  }
}

void read(const Recurrence& r, int snapshot, int first, int count, Cell* own) {
  std::fill_n(own, count, Cell{});
  for_each_page(r, snapshot, first, count, own,
                [](float* stored, Cell* to, size_t bytes) { std::memcpy(to, stored, bytes); });
}

void write(const Recurrence& r, int snapshot, int first, int count, Cell* own) {
  for_each_page(r, snapshot, first, count, own,
                [](float* stored, Cell* from, size_t bytes) { std::memcpy(stored, from, bytes); });
}

// out = bias + the taps times the last kTaps inputs, for each channel alone.
void convolve(const Convolve& c, Recurrence::Run run, int first_cell) {
  constexpr int kPast = kTaps - 1;
  const int n_cells = std::min<int>(kTaskCells, ceil_div(c.width, kCell) - first_cell);
  Cell past[kTaskCells * kPast];
  read(c.recurrence, run.source, first_cell * kPast, n_cells * kPast, past);
  for (int token = run.first; token < run.first + run.count; ++token) {
    for (int cell = 0; cell < n_cells; ++cell) {
      const int at = (first_cell + cell) * kCell, n = c.width - at;
      const Cell now = Cell::of(c.x.at<float>(token) + at, n);
      Cell y = c.bias ? Cell::of(c.bias + at, n) : Cell{}, *own = past + cell * kPast;
      for (int tap = 0; tap < kTaps; ++tap) {
        const Cell weight = Cell::of(c.taps + int64_t{tap} * c.width + at, n);
        const Cell x = tap < kPast ? own[tap] : now;
        for (int h = 0; h < kCellVectors; ++h)
          y.part[h] = fma(weight.part[h], x.part[h], y.part[h]);
        if (tap) own[tap - 1] = x;
      }
      for (int h = 0; c.has_silu && h < kCellVectors; ++h)
        y.part[h] = times_sigmoid(y.part[h], y.part[h]);
      y.put(c.out.at<float>(token) + at, n);
    }
    write(c.recurrence, c.recurrence.targets[token], first_cell * kPast, n_cells * kPast, past);
  }
}

// The gated delta rule, for 16 columns of one head's state S:
//   S = decay S;  S += k (beta (v - k S));  out = q S
void delta_rule(const DeltaRule& d, Recurrence::Run run, int head, int tile) {
  const int dim = d.key_dim, key_head = head / (d.n_heads / d.n_key_heads);
  const int first_cell = (head * d.n_tiles() + tile) * dim, n = d.value_dim - tile * kCell;
  Cell state[kMostKeyDim], recalled{};
  read(d.recurrence, run.source, first_cell, dim, state);
  const int end = run.first + run.count;
  const auto key_of = [&](int token) { return d.k.at<float>(std::min(token, end - 1), key_head); };
  const float* k = key_of(run.first);
  for (int i = 0; i < dim; ++i) {
    for (int h = 0; h < kCellVectors; ++h) {
      recalled.part[h] = fma(splat(k[i]), state[i].part[h], recalled.part[h]);
    }
  }
  for (int token = run.first; token < end; ++token) {
    const float dt = d.dt.at<float>(token)[head] + d.biases[head];
    const float decay = std::exp(-d.rates[head] * (dt > 20 ? dt : std::log1p(std::exp(dt))));
    const float beta = 1 / (1 + std::exp(-d.beta.at<float>(token)[head]));
    Cell change = Cell::of(d.v.at<float>(token, head) + tile * kCell, n), out{};
    for (int h = 0; h < kCellVectors; ++h) {
      change.part[h] = (change.part[h] - recalled.part[h] * decay) * beta;
    }
    // The same pass over the state also computes k S for the next token.
    const float *q = d.q.at<float>(token, key_head), *next = key_of(token + 1);
    recalled = {};
    for (int i = 0; i < dim; ++i) {
      KVEXT_UNROLL
      for (int h = 0; h < kCellVectors; ++h) {
        const Vec s = state[i].part[h] = fma(splat(k[i]), change.part[h], state[i].part[h] * decay);
        out.part[h] = fma(splat(q[i]), s, out.part[h]);
        recalled.part[h] = fma(splat(next[i]), s, recalled.part[h]);
      }
    }
    k = next;
    Cell(out).put(d.out.at<float>(token, head) + tile * kCell, n);
    write(d.recurrence, d.recurrence.targets[token], first_cell, dim, state);
  }
}

// Calls body(run, part) for each part of each run that has tokens.
template <class Body>
void add_runs(Program& program, const Recurrence& r, int64_t n_parts, Body body) {
  program.add(r.n_runs * n_parts, [=](int64_t task) {
    if (const Recurrence::Run run = r.run(task / n_parts); run.count) body(run, task % n_parts);
  });
}

}  // namespace

template <>
void add_vector_stages<kInstructionSet>(Program& program, const Convolve& c) {
  add_runs(program, c.recurrence, ceil_div(c.width, kCell * kTaskCells),
           [c](Recurrence::Run run, int part) { convolve(c, run, part * kTaskCells); });
}

template <>
void add_vector_stages<kInstructionSet>(Program& program, const DeltaRule& d) {
  add_runs(program, d.recurrence, int64_t{d.n_heads} * d.n_tiles(),
           [d](Recurrence::Run run, int part) {
             delta_rule(d, run, part / d.n_tiles(), part % d.n_tiles());
           });
}

}  // namespace kvext::cpu
