// Runs a CUDA grid on the host: blocks in random order, and a fiber for each thread of a block.
#pragma once

#include <functional>
#include <string>

namespace shim {

struct Index {
  unsigned x;
};

extern Index threadIdx, blockIdx;

void run_grid(int n_blocks, int n_threads, int shared_bytes, const std::function<void()>& kernel);

// For the running thread.
void* shared_memory();  // starts as NaN, and is exactly as long as the launch asked
void block_barrier(int line);
float exchange(float value, unsigned from_lane);  // waits for the whole warp

[[noreturn]] void fail(const std::string& message);

}  // namespace shim
