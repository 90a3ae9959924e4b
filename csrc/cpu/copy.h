// Copies of heads to and from scattered pages, with the prefetching that such short copies need.
#pragma once

#include <algorithm>
#include <cstring>

#include "paged.h"

namespace kvext::cpu {

// Heads that lie `stride` bytes apart.
struct Strided {
  char* data;
  int64_t stride;
};

// Copies heads in the order in which they are added. Each is prefetched when it is added, and is
// copied kLagBytes later.
class Copier {
 public:
  explicit Copier(int head_bytes)
      : head_bytes_(head_bytes),
        lag_(std::min<int64_t>(ceil_div(kLagBytes, head_bytes), kSize - 1)) {}

  void add(Strided to, Strided from, int n_heads) {
    for (int i = 0; i < n_heads; ++i, to.data += to.stride, from.data += from.stride) {
      for (int byte = 0; byte < head_bytes_; byte += 64) {
        __builtin_prefetch(from.data + byte, 0, 2);
        __builtin_prefetch(to.data + byte, 0, 2);
      }
      waiting_[n_added_++ % kSize] = {to.data, from.data};
      if (n_added_ - n_copied_ > lag_) copy_one();
    }
  }

  // Copies the heads that are still waiting.
  void finish() {
    while (n_copied_ < n_added_) copy_one();
  }

 private:
  static constexpr int kLagBytes = 2048, kSize = 128;

  void copy_one() {
    const Copy& copy = waiting_[n_copied_++ % kSize];
    std::memmove(copy.to, copy.from, head_bytes_);
  }

  struct Copy {
    char *to, *from;
  };
  Copy waiting_[kSize];
  int head_bytes_;
  uint64_t lag_, n_added_ = 0, n_copied_ = 0;
};

}  // namespace kvext::cpu
