// The recurrent layers' kernels: a causal convolution and the gated delta rule. A thread holds a
// small part of one row's float32 state in registers and updates it for each of the row's tokens,
// so a prefill gives exactly the state that single steps give.
// With one token they are bound by the memory traffic of the state, and with many by each token's
// latency.
#include "cuda/activate.cuh"

namespace kvext::cuda {
namespace {

// In the delta rule, a warp takes eight columns of a head's state, and four lanes share each
// column.
constexpr int kColumns = 8, kDown = kWarpSize / kColumns, kRows = kMostKeyDim / kDown;

// out = bias + the taps times the last kTaps inputs. A thread takes one channel.
template <class T>
__global__ void convolve(Convolve c) {
  const Recurrence& r = c.recurrence;
  const int n_channels = ceil_div(c.width, kCell) * kCell, channel = thread_index() % n_channels;
  if (thread_index() / n_channels >= r.n_runs) return;
  const Recurrence::Run run = r.run(thread_index() / n_channels);
  const bool exists = channel < c.width;
  const int first_cell = channel / kCell * (kTaps - 1);
  float x[kTaps] = {}, taps[kTaps] = {};
#pragma unroll
  for (int i = 0; i < kTaps; ++i) {
    if (exists) taps[i] = c.taps[int64_t{i} * c.width + channel];
    if (const float* cell = i ? r.cell(run.source, first_cell + i - 1) : nullptr) {
      x[i] = cell[channel % kCell];
    }
  }
  for (int token = run.first; token < run.first + run.count; ++token) {
    float y = c.bias && exists ? c.bias[channel] : 0;
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      x[i] = i + 1 < kTaps ? x[(i + 1) % kTaps] : exists ? widen(c.x.at<T>(token)[channel]) : 0;
      y += taps[i] * x[i];
      if (float* cell = i ? r.cell(r.targets[token], first_cell + i - 1) : nullptr) {
        cell[channel % kCell] = x[i];
      }
    }
    if (exists) c.out.at<T>(token)[channel] = narrow<T>(c.has_silu ? times_sigmoid(y, y) : y);
  }
}

// The gated delta rule, on a head's state S:
//   S = decay S;  S += k (beta (v - k S));  out = q S
template <class T>
__global__ void __launch_bounds__(kThreads, 3) delta_rule(DeltaRule d) {
  const Recurrence& r = d.recurrence;
  const int per_head = d.n_tiles() * (kCell / kColumns), lane = threadIdx.x % kWarpSize;
  const int64_t warp = thread_index() / kWarpSize;
  if (warp / per_head / d.n_heads >= r.n_runs) return;
  const Recurrence::Run run = r.run(warp / per_head / d.n_heads);
  const int head = warp / per_head % d.n_heads, key_head = head / (d.n_heads / d.n_key_heads);
  const int column = warp % per_head * kColumns + lane / kDown, first_row = lane % kDown;
  const int first_cell = (head * d.n_tiles() + column / kCell) * d.key_dim + first_row;
  const int n_rows = (d.key_dim - first_row + kDown - 1) / kDown;
  const bool exists = column < d.value_dim;

  float state[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const float* cell = i < n_rows ? r.cell(run.source, first_cell + i * kDown) : nullptr;
    state[i] = cell ? cell[column % kCell] : 0;
  }
  for (int token = run.first; token < run.first + run.count; ++token) {
    const float dt = widen(d.dt.at<T>(token)[head]) + d.biases[head];
    const float decay = expf(-d.rates[head] * (dt > 20 ? dt : log1pf(expf(dt))));
    const T *q = d.q.at<T>(token, key_head) + first_row,
            *k = d.k.at<T>(token, key_head) + first_row;
    float keys[kRows], recalled = 0, out = 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      keys[i] = i < n_rows ? widen(k[i * kDown]) : 0;
      recalled += keys[i] * state[i];
    }
    const float value = exists ? widen(d.v.at<T>(token, head)[column]) : 0;
    const float change =
        times_sigmoid(value - lane_sum(recalled, kDown) * decay, widen(d.beta.at<T>(token)[head]));
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      state[i] = state[i] * decay + keys[i] * change;
      if (i < n_rows) out += widen(q[i * kDown]) * state[i];
    }
    out = lane_sum(out, kDown);
    if (exists && first_row == 0) d.out.at<T>(token, head)[column] = narrow<T>(out);
    const int target = r.targets[token];
    if (target < 0) continue;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (float* cell = i < n_rows ? r.cell(target, first_cell + i * kDown) : nullptr) {
        cell[column % kCell] = state[i];
      }
    }
  }
}

}  // namespace

void add_launches(Plan& plan, const Convolve& c) {
  const Grid grid{ceil_div(c.recurrence.n_runs * ceil_div(c.width, kCell) * kCell, kThreads)};
  with_type(c.x.dtype, [&](auto t) { add_launch(plan, grid, convolve<decltype(t)>, c); });
}

void add_launches(Plan& plan, const DeltaRule& d) {
  const int64_t n_warps =
      int64_t{d.recurrence.n_runs} * d.n_heads * d.n_tiles() * (kCell / kColumns);
  with_type(d.v.dtype, [&](auto t) {
    add_launch(plan, {ceil_div(n_warps, kWarps)}, delta_rule<decltype(t)>, d);
  });
}

}  // namespace kvext::cuda
