// Moves K and V from one slot to another in every layer, as if all reads came before any write.
//   src_slots, dst_slots  [n_moves]; a move with either slot outside the pool is skipped
// A plane is one head of one layer's K or V. A block walks a range of the moves through one plane,
// a batch at a time, reading all of a batch before it writes any. So only a source that another
// range or an earlier batch overwrites has to be staged first. Disjoint moves stage nothing, and
// ascending ones only where ranges meet; a permutation may stage everything.
// Bound by memory: a thread moves 16 bytes at a time, with eight loads in flight.
#include "cuda/device.cuh"

namespace kvext::cuda {
namespace {

constexpr int kLoads = 8;
constexpr int kBlocksWanted = 768;  // enough loads in flight for an H100
constexpr int kPlanesPerWarp = 16;

struct Schedule {
  int n_planes, n_pieces;  // pieces of 16 bytes in a head
  int batch_moves, range_moves;
  uint4* staged;   // [n_planes, n_moves, n_pieces]
  int* writers;    // [n_slots]; never cleared, so an entry counts only if its move agrees
  int* is_staged;  // [n_moves]
};

__device__ bool changes(const Compact& c, int64_t move) {
  return move >= 0 && move < c.n_moves && c.is_move(move) && c.src_slots[move] != c.dst_slots[move];
}

__device__ uint4* head_at(const Compact& c, int plane, int slot) {
  const int n = c.pool.n_kv_heads;
  return c.pool.at_slot<uint4>(plane / n % 2, slot, plane % n, plane / n / 2);
}

__device__ uint4* staged_at(const Compact& c, const Schedule& s, int plane, int64_t move) {
  return s.staged + (int64_t{plane} * c.n_moves + move) * s.n_pieces;
}

__global__ void note_writers(Compact c, Schedule s) {
  const int64_t move = thread_index();
  if (changes(c, move)) s.writers[c.dst_slots[move]] = move;
}

// A warp takes one move, in a few planes.
__global__ void stage_sources(Compact c, Schedule s) {
  const int64_t warp = thread_index() / kWarpSize;
  const int move = warp % c.n_moves, lane = threadIdx.x % kWarpSize;
  const int64_t first_plane = warp / c.n_moves * kPlanesPerWarp;
  if (first_plane >= s.n_planes || !changes(c, move)) return;
  const int source = c.src_slots[move], writer = s.writers[source];
  const bool is_staged = changes(c, writer) && c.dst_slots[writer] == source &&
                         (writer / s.range_moves != move / s.range_moves ||
                          writer / s.batch_moves < move / s.batch_moves);
  if (first_plane == 0 && lane == 0) s.is_staged[move] = is_staged;
  if (!is_staged) return;
  const int count = min(kPlanesPerWarp, s.n_planes - int(first_plane)) * s.n_pieces;
#pragma unroll 4
  for (int index = lane; index < count; index += kWarpSize) {
    const int plane = first_plane + index / s.n_pieces, piece = index % s.n_pieces;
    staged_at(c, s, plane, move)[piece] = head_at(c, plane, source)[piece];
  }
}

__global__ void __launch_bounds__(kThreads) move_ranges(Compact c, Schedule s) {
  const int plane = blockIdx.x % s.n_planes;
  const int64_t begin = int64_t{blockIdx.x / s.n_planes} * s.range_moves;
  for (int64_t first = begin; first < begin + s.range_moves && first < c.n_moves;
       first += s.batch_moves) {
    uint4 held[kLoads] = {};
    uint4* targets[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int index = i * kThreads + threadIdx.x, piece = index % s.n_pieces;
      const int64_t move = first + index / s.n_pieces;
      if (move >= first + s.batch_moves || !changes(c, move)) continue;
      held[i] = (s.is_staged[move] ? staged_at(c, s, plane, move)
                                   : head_at(c, plane, c.src_slots[move]))[piece];
      targets[i] = head_at(c, plane, c.dst_slots[move]) + piece;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (targets[i]) *targets[i] = held[i];
    }
  }
}

}  // namespace

void launch(const Stream& stream, const Compact& c) {
  Schedule s;
  s.n_planes = c.pool.n_layers * 2 * c.pool.n_kv_heads;
  if (c.n_moves == 0 || s.n_planes == 0) return;
  s.n_pieces = c.pool.head_bytes() / sizeof(uint4);
  s.batch_moves = kLoads * kThreads / s.n_pieces;
  const int ranges_wanted = std::max(1, kBlocksWanted / s.n_planes);
  s.range_moves = ceil_div(ceil_div(c.n_moves, s.batch_moves), ranges_wanted) * s.batch_moves;

  const int64_t n_staged = int64_t{s.n_planes} * c.n_moves * s.n_pieces;
  const int64_t n_slots = std::min<int64_t>(c.pool.n_slots(), int64_t{1} << 31);
  s.staged = static_cast<uint4*>(
      stream.workspace(n_staged * sizeof(uint4) + (n_slots + c.n_moves) * sizeof(int)));
  s.writers = reinterpret_cast<int*>(s.staged + n_staged);
  s.is_staged = s.writers + n_slots;

  const int64_t n_warps = c.n_moves * ceil_div(s.n_planes, kPlanesPerWarp);
  launch_grid(stream, ceil_div(c.n_moves, kThreads), 0, note_writers, c, s);
  launch_grid(stream, ceil_div(n_warps, kWarps), 0, stage_sources, c, s);
  launch_grid(stream, ceil_div(c.n_moves, s.range_moves) * s.n_planes, 0, move_ranges, c, s);
}

}  // namespace kvext::cuda
