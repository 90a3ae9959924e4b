// Nothing but the kernels' two multiply-adds, on registers: the processor's arithmetic limit.
#include "cpu/simd/simd.h"

using namespace kvext::cpu;

// Returns the operations that it did.
extern "C" double spin(bool is_integer, int n_threads, int n_turns) {
  constexpr int kSums = 12;
#pragma omp parallel num_threads(n_threads)
  {
    const auto turns = [=](auto x, auto step) {
      decltype(x) sums[kSums] = {};
      for (int turn = 0; turn < n_turns; ++turn) {
        KVEXT_UNROLL
        for (int i = 0; i < kSums; ++i) {
          asm volatile("" : "+v"(x));  // so that no product is known in advance
          sums[i] = step(x, x, sums[i]);
        }
      }
      KVEXT_UNROLL
      for (int i = 0; i < kSums; ++i) asm volatile("" : : "v"(+sums[i]));
    };
    is_integer ? turns(Ints{} + 1, [](Ints a, Ints b, Ints c) { return dot(a, b, c); })
               : turns(splat(1), [](Vec a, Vec b, Vec c) { return fma(a, b, c); });
  }
  return (is_integer ? 4.0 : 2.0) * kLanes * kSums * n_turns * n_threads;
}
