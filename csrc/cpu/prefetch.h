// Prefetching of a run of bytes.
#pragma once

namespace kvext::cpu {
namespace {

// The values are those of __builtin_prefetch's locality.
enum class Cache { kL2 = 2, kL1 = 3 };

template <Cache kInto>
inline void prefetch(const void* first, int n_bytes) {
  for (int byte = 0; byte < n_bytes; byte += 64) {
    __builtin_prefetch(static_cast<const char*>(first) + byte, 0, int(kInto));
  }
}

}  // namespace
}  // namespace kvext::cpu
