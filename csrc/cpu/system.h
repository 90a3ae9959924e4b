// All that the CPU module needs of the processor and of the process's threads.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace kvext::cpu {

// Only BlockLinear and Attention are built for the two with VNNI.
enum class InstructionSet { kPortable, kNeon, kAvx2, kAvx2Vnni, kAvx512, kAvx512Vnni };

// The builds that this processor can run, from the plainest.
std::vector<InstructionSet> runnable_sets();

// One turn of a loop that waits for another thread.
void spin_once();

// Has `run_team` use an OpenMP runtime that is already in the process. The module links none: a
// second one aborts on Windows and macOS, and elsewhere its threads compete with torch's.
// `address_of` gives 0 for a function that the runtime lacks. Returns whether it has enough.
bool use_openmp(const std::function<std::uintptr_t(const char*)>& address_of);

// Calls member(index) on up to `n_threads` threads, this one among them, and waits for them all.
// Without OpenMP, each call starts its own threads.
void run_team(int n_threads, const std::function<void(int)>& member);

}  // namespace kvext::cpu
