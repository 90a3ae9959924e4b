// Detects the processor's instruction sets, and starts threads.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace kvext::cpu {

// Only BlockLinear and Attention are built for the two with VNNI.
enum class InstructionSet { kPortable, kNeon, kAvx2, kAvx2Vnni, kAvx512, kAvx512Vnni };

// Returns the instruction sets that this processor can run, from the most basic to the best.
std::vector<InstructionSet> runnable_sets();

// Pauses for one iteration of a loop that waits for another thread.
void spin_once();

// Makes `run_team` use an OpenMP runtime that is already in the process, and returns whether that
// runtime has the necessary functions. `address_of` must return 0 for a function that it lacks.
// The module links no OpenMP of its own, because a second runtime aborts on Windows and macOS, and
// elsewhere its threads compete with torch's.
bool use_openmp(const std::function<std::uintptr_t(const char*)>& address_of);

// Calls member(index) on up to `n_threads` threads, this one among them, and waits for them all.
// Without OpenMP, each call starts its own threads.
void run_team(int n_threads, const std::function<void(int)>& member);

}  // namespace kvext::cpu
