#include "cpu/system.h"

#include <system_error>
#include <thread>

namespace kvext::cpu {
namespace {

using Member = std::function<void(int)>;

// What a compiler calls for `#pragma omp parallel`. GCC's runtime has GOMP_parallel. Intel's and
// LLVM's have __kmpc_fork_call, and outside Windows GOMP_parallel too.
struct OpenMp {
  // Where a region is in the source, which __kmpc_fork_call wants to be told.
  struct Location {
    int32_t reserved, flags, unused[2];
    const char* source;
  };
  using Outlined = void (*)(int32_t*, int32_t*, void*);

  int (*thread_number)();
  void (*parallel)(void (*)(void*), void*, unsigned n_threads, unsigned flags);
  int32_t (*global_number)(Location*);
  void (*push_n_threads)(Location*, int32_t global_number, int32_t n_threads);
  void (*fork_call)(Location*, int32_t n_arguments, Outlined, ...);
} openmp;

void take_part(void* member) { (*static_cast<const Member*>(member))(openmp.thread_number()); }

void run_on_new_threads(int n_threads, const Member& member) {
  std::vector<std::thread> threads;
  threads.reserve(n_threads);
  try {
    for (int index = 1; index < n_threads; ++index) threads.emplace_back(std::cref(member), index);
  } catch (const std::system_error&) {
    // The system allows no more threads, so those that have started do all the work.
  }
  member(0);
  for (std::thread& thread : threads) thread.join();
}

#ifdef __x86_64__
struct Cpuid {
  Cpuid(uint32_t leaf, uint32_t subleaf) {
    asm volatile("cpuid" : "=a"(a), "=b"(b), "=c"(c), "=d"(d) : "0"(leaf), "2"(subleaf));
  }
  uint32_t a, b, c, d;
};

bool has_bits(uint32_t word, std::initializer_list<int> bits) {
  for (int bit : bits) {
    if (!(word >> bit & 1)) return false;
  }
  return true;
}

// Returns a bit for each kind of register that the operating system saves on a context switch.
uint32_t saved_registers() {
  uint32_t low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#endif

}  // namespace

// __builtin_cpu_supports would need a library that clang-cl does not link.
std::vector<InstructionSet> runnable_sets() {
  std::vector<InstructionSet> sets{InstructionSet::kPortable};
#if defined(__aarch64__)
  sets.push_back(InstructionSet::kNeon);
#elif defined(__x86_64__)
  enum { kFma = 12, kOsXsave = 27, kAvx = 28, kF16c = 29 };
  enum { kAvx2 = 5, kAvx512F = 16, kAvx512Dq = 17, kAvx512Bw = 30, kAvx512Vl = 31 };
  enum { kAvxVnni = 4, kAvx512Vnni = 11 };
  enum { kXmm = 1, kYmm = 2, kMasks = 5, kLowZmm = 6, kHighZmm = 7 };
  if (Cpuid(0, 0).a < 7 || !has_bits(Cpuid(1, 0).c, {kFma, kOsXsave, kAvx, kF16c})) return sets;
  const Cpuid extended(7, 0);
  if (!has_bits(extended.b, {kAvx2}) || !has_bits(saved_registers(), {kXmm, kYmm})) return sets;
  sets.push_back(InstructionSet::kAvx2);
  if (extended.a >= 1 && has_bits(Cpuid(7, 1).a, {kAvxVnni})) {
    sets.push_back(InstructionSet::kAvx2Vnni);
  }
  if (!has_bits(extended.b, {kAvx512F, kAvx512Dq, kAvx512Bw, kAvx512Vl}) ||
      !has_bits(saved_registers(), {kMasks, kLowZmm, kHighZmm})) {
    return sets;
  }
  sets.push_back(InstructionSet::kAvx512);
  if (has_bits(extended.c, {kAvx512Vnni})) sets.push_back(InstructionSet::kAvx512Vnni);
#endif
  return sets;
}

void spin_once() {
#if defined(__aarch64__)
  asm volatile("yield");
#elif defined(__x86_64__)
  asm volatile("pause");
#endif
}

bool use_openmp(const std::function<std::uintptr_t(const char*)>& address_of) {
  const auto find = [&](auto*& function, const char* name) {
    function = reinterpret_cast<decltype(+function)>(address_of(name));
    return function != nullptr;
  };
  OpenMp found{};
  const bool is_enough = find(found.thread_number, "omp_get_thread_num") &&
                         (find(found.parallel, "GOMP_parallel") ||
                          (find(found.global_number, "__kmpc_global_thread_num") &&
                           find(found.push_n_threads, "__kmpc_push_num_threads") &&
                           find(found.fork_call, "__kmpc_fork_call")));
  openmp = is_enough ? found : OpenMp{};
  return is_enough;
}

void run_team(int n_threads, const Member& member) {
  void* argument = const_cast<Member*>(&member);
  if (openmp.parallel) return openmp.parallel(take_part, argument, n_threads, 0);
  if (!openmp.fork_call) return run_on_new_threads(n_threads, member);
  constexpr int32_t kIsFromC = 2;
  static OpenMp::Location location{0, kIsFromC, {}, ";kvext;run_team;0;0;;"};
  openmp.push_n_threads(&location, openmp.global_number(&location), n_threads);
  openmp.fork_call(&location, 1, [](int32_t*, int32_t*, void* m) { take_part(m); }, argument);
}

}  // namespace kvext::cpu
