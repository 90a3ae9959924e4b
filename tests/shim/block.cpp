// The scheduler is as unkind as CUDA allows. Warps take turns in random order, and each runs all
// the way to the next block barrier before another moves, so a missing barrier shows as a read of
// what is not yet written. Within a warp, lanes meet only at shuffles.
#include "block.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

// Running totals that tests read: the blocks launched, and the bytes read by asynchronous copies.
extern "C" {
__attribute__((visibility("default"))) int64_t shim_blocks = 0, shim_copied = 0;
}

namespace shim {

Index threadIdx, blockIdx, blockDim, gridDim;

const std::array<float, 1 << 16> kHalves = [] {
  std::array<float, 1 << 16> all;
  for (size_t bits = 0; bits < all.size(); ++bits)
    all[bits] = __builtin_bit_cast(_Float16, uint16_t(bits));
  return all;
}();

namespace {

constexpr int kWarpSize = 32, kMaxThreads = 1024, kMaxSharedBytes = 99 << 10;  // as on sm_86
constexpr size_t kStackBytes = 256 << 10;

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Copy {
  void* to;
  const void* from;
  int size, n_read, group;
};

struct Fiber {
  void* resume[5];
  State state;
  int barrier_line;
  std::vector<Copy> copies;  // not yet waited for
  int n_groups;
};

Fiber fibers[kMaxThreads];
int n_fibers = 0;
void* scheduler[5];
const std::function<void()>* running_kernel;
void* shared;
alignas(16) char given[kWarpSize * kGatherBytes], gathered[kWarpSize * kGatherBytes];
Combine combiner;
std::string failure;
std::minstd_rand order;

// The builtins switch stacks without the system calls that swapcontext makes.
// noipa keeps callers from assuming that a register survives the switch.
__attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void switch_to(void** to, void** from) {
  if (!__builtin_setjmp(from)) jump(to);
}

void suspend(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  switch_to(scheduler, fiber.resume);
}

void fiber_main() {
  for (;;) {
    suspend(State::kDone);
    (*running_kernel)();
  }
}

__attribute__((noipa)) void start_fiber(int index) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_size = kStackBytes;
  context.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  makecontext(&context, fiber_main, 0);
  threadIdx.x = index;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

std::vector<int> shuffled(int count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  std::shuffle(indices.begin(), indices.end(), order);
  return indices;
}

void run_warp(int first) {
  Fiber* lanes = fibers + first;
  // Any odd step visits every lane, and costs less than a shuffle.
  for (const unsigned start = order(), step = order() / 256 | 1;;) {
    int n_shuffling = 0;
    for (unsigned turn = 0; turn < kWarpSize; ++turn) {
      const int lane = (start + turn * step) % kWarpSize;
      threadIdx.x = first + lane;
      if (lanes[lane].state == State::kReady) switch_to(lanes[lane].resume, scheduler);
      if (!failure.empty()) throw std::runtime_error(failure);
      n_shuffling += lanes[lane].state == State::kAtShuffle;
    }
    if (n_shuffling == 0) return;
    if (n_shuffling < kWarpSize) throw std::runtime_error("only part of a warp reached a shuffle");
    combiner ? combiner(given, gathered) : void(std::memcpy(gathered, given, sizeof given));
    for (int lane = 0; lane < kWarpSize; ++lane) lanes[lane].state = State::kReady;
  }
}

void run_block(int n_threads) {
  for (int i = 0; i < n_threads; ++i) fibers[i].copies.clear(), fibers[i].n_groups = 0;
  do {
    for (int i = 0; i < n_threads; ++i) fibers[i].state = State::kReady;
    for (int warp : shuffled(n_threads / kWarpSize)) run_warp(warp * kWarpSize);
    for (int i = 0; i < n_threads; ++i) {
      if (fibers[i].state != fibers[0].state ||
          (fibers[i].state == State::kAtBarrier &&
           fibers[i].barrier_line != fibers[0].barrier_line)) {
        throw std::runtime_error("only part of a block reached a barrier");
      }
    }
  } while (fibers[0].state == State::kAtBarrier);
}

}  // namespace

void run_grid(int n_blocks, int n_threads, int shared_bytes, const std::function<void()>& kernel) {
  if (n_blocks < 1 || n_threads < 1 || n_threads > kMaxThreads || n_threads % kWarpSize ||
      shared_bytes > kMaxSharedBytes) {
    throw std::runtime_error("invalid launch configuration");
  }
  void* memory = nullptr;
  if (posix_memalign(&memory, 16, shared_bytes)) throw std::bad_alloc();
  const std::unique_ptr<void, void (*)(void*)> owner(memory, std::free);
  shared = memory, running_kernel = &kernel, blockDim.x = n_threads, failure.clear();
  gridDim.x = n_blocks;
  shim_blocks += n_blocks;
  while (n_fibers < n_threads) start_fiber(n_fibers++);
  try {
    for (int block : shuffled(n_blocks)) {
      blockIdx.x = block;
      std::memset(shared, 0xff, shared_bytes);
      run_block(n_threads);
    }
  } catch (...) {
    n_fibers = 0;  // some are stuck inside the kernel
    throw;
  }
}

void* shared_memory() { return shared; }

void block_barrier(int line) {
  fibers[threadIdx.x].barrier_line = line;
  suspend(State::kAtBarrier);
}

const void* gather(const void* value, int n_bytes, Combine combine) {
  combiner = combine;
  std::memcpy(given + threadIdx.x % kWarpSize * n_bytes, value, n_bytes);
  suspend(State::kAtShuffle);
  return gathered;
}

void copy_async(void* to, const void* from, int size, int n_read) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % size) {
    fail("an asynchronous copy is not aligned");
  }
  if (n_read < 0 || n_read > size) fail("an asynchronous copy reads more than its size");
  std::memset(to, 0xff, size);
  shim_copied += n_read;
  Fiber& fiber = fibers[threadIdx.x];
  fiber.copies.push_back({to, from, size, n_read, fiber.n_groups});
}

void commit_copies() { ++fibers[threadIdx.x].n_groups; }

void wait_for_copies(int n_pending_groups) {
  Fiber& fiber = fibers[threadIdx.x];
  auto copy = fiber.copies.begin();
  for (; copy != fiber.copies.end() && copy->group < fiber.n_groups - n_pending_groups; ++copy) {
    std::memset(copy->to, 0, copy->size);
    if (copy->n_read) std::memmove(copy->to, copy->from, copy->n_read);
  }
  fiber.copies.erase(fiber.copies.begin(), copy);
}

void fail(const std::string& message) {
  failure = message;
  for (;;) suspend(State::kDone);
}

}  // namespace shim
