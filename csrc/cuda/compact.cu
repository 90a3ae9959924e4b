// Moves K and V from one slot to another in every layer, as if all reads came before any write.
//   src_slots, dst_slots  [n_moves]; a move with either slot outside the pool is skipped
// A plane is one head of one layer's K or V. A block applies a range of the moves to one plane, a
// batch at a time, and reads all of a batch before it writes any. So a source has to be staged in
// scratch memory only if another range or an earlier batch overwrites it. Disjoint moves stage
// nothing, ascending moves stage only where ranges meet, and a permutation may stage everything.
// Bound by memory: a thread moves 16 bytes at a time, with eight loads in flight. Each move's slots
// are converted to byte offsets once, as a Route, so each load of data waits for only one other
// load.
#include "cuda/device.cuh"

namespace kvext::cuda {
namespace {

constexpr int kLoads = 8;
constexpr int kBlocksWanted = 768;  // enough loads in flight for an H100

// One move's source and destination, in bytes from the start of a plane.
struct alignas(16) Route {
  int64_t from;  // negative: the move is staged, and this is the complement of its source
  int64_t to;    // negative: the move is skipped
};

struct Schedule {
  int n_planes, n_pieces;  // pieces of 16 bytes in a head
  int pass_moves;          // the moves that a block covers with one load from each thread
  int batch_moves, range_moves;
  uint4* staged;  // [n_planes, n_moves, n_pieces]
  Route* routes;  // [2, n_moves]: K's, then V's
  int* writers;   // [n_slots]: the move that writes each slot; uninitialised, so check the move
};

__device__ bool changes(const Compact& c, int64_t move) {
  return move >= 0 && move < c.n_moves && c.is_move(move) && c.src_slots[move] != c.dst_slots[move];
}

__device__ char* plane_at(const Pool& pool, int plane) {
  const int n = pool.n_kv_heads;
  return pool.at_slot<char>(plane / n % 2, 0, plane % n, plane / n / 2);
}

__device__ const Route* routes_of(const Compact& c, const Schedule& s, int plane) {
  return s.routes + int64_t{plane / c.pool.n_kv_heads % 2} * c.n_moves;
}

__device__ uint4* staged_at(const Compact& c, const Schedule& s, int plane, int64_t move) {
  return s.staged + (int64_t{plane} * c.n_moves + move) * s.n_pieces;
}

__global__ void note_writers(Compact c, Schedule s) {
  const int64_t move = thread_index();
  if (changes(c, move)) s.writers[c.dst_slots[move]] = move;
}

__global__ void find_routes(Compact c, Schedule s) {
  if (thread_index() >= c.n_moves) return;
  const int move = thread_index();
  Route k{0, -1}, v{0, -1};
  if (changes(c, move)) {
    const int source = c.src_slots[move], target = c.dst_slots[move], writer = s.writers[source];
    const bool is_staged = changes(c, writer) && c.dst_slots[writer] == source &&
                           (writer / s.range_moves != move / s.range_moves ||
                            writer / s.batch_moves < move / s.batch_moves);
    const auto route = [&, size = c.pool.page_size](const Pages& pages) {
      const int64_t from = pages.byte_offset(source / size, 0, source % size);
      return Route{is_staged ? ~from : from, pages.byte_offset(target / size, 0, target % size)};
    };
    k = route(c.pool.k), v = route(c.pool.v);
  }
  s.routes[move] = k, s.routes[int64_t{c.n_moves} + move] = v;
}

// A thread takes one piece of one move, in up to kLoads of K's planes or of V's.
__global__ void stage_sources(Compact c, Schedule s) {
  const int n_kv = c.pool.n_kv_heads, n_heads = s.n_planes / 2;
  const int n_groups = ceil_div(n_heads, kLoads), group = blockIdx.x % (2 * n_groups);
  const int is_v = group % 2, first = group / 2 * kLoads;
  const int move_in_pass = threadIdx.x / s.n_pieces, piece = threadIdx.x % s.n_pieces;
  const int64_t move = int64_t{blockIdx.x / (2 * n_groups)} * s.pass_moves + move_in_pass;
  if (move_in_pass >= s.pass_moves || move >= c.n_moves) return;
  const int64_t from = ~s.routes[int64_t{is_v} * c.n_moves + move].from;
  if (from < 0) return;
  const Pages pages = is_v ? Pages(c.pool.v) : Pages(c.pool.k);
  uint4 held[kLoads] = {};
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const char* plane = pages.at<char>(0, (first + i) % n_kv, 0, (first + i) / n_kv);
    if (first + i < n_heads) held[i] = reinterpret_cast<const uint4*>(plane + from)[piece];
  }
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int plane = ((first + i) / n_kv * 2 + is_v) * n_kv + (first + i) % n_kv;
    if (first + i < n_heads) staged_at(c, s, plane, move)[piece] = held[i];
  }
}

__global__ void __launch_bounds__(kThreads, 6) move_ranges(Compact c, Schedule s) {
  const int plane = blockIdx.x % s.n_planes;
  const int move_in_pass = threadIdx.x / s.n_pieces, piece = threadIdx.x % s.n_pieces;
  char* pieces = plane_at(c.pool, plane) + piece * sizeof(uint4);
  const int64_t begin = int64_t{blockIdx.x / s.n_planes} * s.range_moves;
  const int n_moves = min(int64_t{s.range_moves}, c.n_moves - begin);
  const Route* routes = routes_of(c, s, plane) + begin;
  const uint4* staged = staged_at(c, s, plane, begin) + piece;
  for (int first = 0; first < n_moves; first += s.batch_moves) {
    Route own[kLoads];
    uint4 held[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int move = first + i * s.pass_moves + move_in_pass;
      own[i] = {0, -1};
      if (move_in_pass < s.pass_moves && move < n_moves) own[i] = routes[move];
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int64_t move = first + i * s.pass_moves + move_in_pass;
      const uint4* from = own[i].from < 0 ? staged + move * s.n_pieces
                                          : reinterpret_cast<const uint4*>(pieces + own[i].from);
      if (own[i].to >= 0) held[i] = *from;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (own[i].to >= 0) *reinterpret_cast<uint4*>(pieces + own[i].to) = held[i];
    }
  }
}

int n_planes(const Pool& pool) { return pool.n_layers * 2 * pool.n_kv_heads; }

}  // namespace

void add_launches(Plan& plan, const Compact& c) {
  Schedule s;
  s.n_planes = n_planes(c.pool);
  if (c.n_moves == 0 || s.n_planes == 0) return;
  s.n_pieces = c.pool.head_bytes() / sizeof(uint4);
  s.pass_moves = kThreads / s.n_pieces, s.batch_moves = kLoads * s.pass_moves;
  const int ranges_wanted = std::max(1, kBlocksWanted / s.n_planes);
  s.range_moves = ceil_div(ceil_div(c.n_moves, s.batch_moves), ranges_wanted) * s.batch_moves;
  s.staged = plan.scratch<uint4>(int64_t{s.n_planes} * c.n_moves * s.n_pieces);
  s.routes = plan.scratch<Route>(int64_t{2} * c.n_moves);
  s.writers = plan.scratch<int>(std::min<int64_t>(c.pool.n_slots(), int64_t{1} << 31));

  const int64_t n_groups = 2 * ceil_div(s.n_planes / 2, kLoads);
  add_launch(plan, {ceil_div(c.n_moves, kThreads)}, note_writers, c, s);
  add_launch(plan, {ceil_div(c.n_moves, kThreads)}, find_routes, c, s);
  add_launch(plan, {ceil_div(c.n_moves, s.pass_moves) * n_groups}, stage_sources, c, s);
  add_launch(plan, {ceil_div(c.n_moves, s.range_moves) * s.n_planes}, move_ranges, c, s);
}

}  // namespace kvext::cuda
