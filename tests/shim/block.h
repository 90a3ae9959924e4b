// Runs a CUDA grid on the host: blocks in random order, and a fiber for each thread of a block.
#pragma once

#include <array>
#include <functional>
#include <string>

namespace shim {

struct Index {
  unsigned x;
};

extern Index threadIdx, blockIdx, blockDim, gridDim;

extern const std::array<float, 1 << 16> kHalves;  // every float16, widened

void run_grid(int n_blocks, int n_threads, int shared_bytes, const std::function<void()>& kernel);

// For the running thread.
void* shared_memory();  // starts as NaN, and is exactly as long as the launch asked
void block_barrier(int line);

// Waits for the whole warp, and returns what each lane gave, or what `combine` makes of that. It is
// valid until the next call.
constexpr int kGatherBytes = 24;
using Combine = void (*)(const void* given, void* result);
const void* gather(const void* value, int n_bytes, Combine combine = nullptr);

// The destination turns to NaN at once. Only when it is waited for does it get `n_read` bytes of
// the source, and zeros up to `size`.
void copy_async(void* to, const void* from, int size, int n_read);
void commit_copies();
void wait_for_copies(int n_pending_groups);

[[noreturn]] void fail(const std::string& message);

}  // namespace shim
