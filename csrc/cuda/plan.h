// The launches that a program's kernels become, and the workspace that they share.
#pragma once

#include <algorithm>

#include "../kernels.h"
#include "cuda/launches.h"

namespace kvext::cuda {

// Each can be turned off, if it fails the self-check on a device.
struct FastPaths {
  bool attention, linear;  // on tensor cores
  bool fusion, graphs;
};

struct SplitList;

// A list of attention's splits that an earlier launch has made. Later layers with the same rows and
// keys use it again.
struct ListedSplits {
  Attention of;
  int n_together;
  SplitList* list;
};

class Plan {
 public:
  // A first plan may be made at any address, just to learn how large the workspace must be.
  Plan(int device, FastPaths fast, std::uintptr_t workspace)
      : device(device), fast(fast), workspace_(workspace) {}

  // Returns device memory for that many elements, which lasts until `free_scratch`. It may hold
  // anything at first.
  template <class T>
  T* scratch(int64_t count) {
    const int64_t start = n_taken_;
    n_taken_ += ceil_div(count * sizeof(T), kAlignment) * kAlignment;
    most_taken_ = std::max(most_taken_, n_taken_);
    return reinterpret_cast<T*>(workspace_ + start);
  }

  // Makes the scratch memory that has been taken so far last until the program ends.
  void keep_scratch() { n_kept_ = n_taken_; }
  void free_scratch() { n_taken_ = n_kept_; }
  int64_t workspace_bytes() const { return most_taken_; }

  int device;
  FastPaths fast;
  std::vector<Launch> launches;
  std::vector<ListedSplits> listed_splits;

 private:
  static constexpr int64_t kAlignment = 128;

  std::uintptr_t workspace_;
  int64_t n_kept_ = 0, n_taken_ = 0, most_taken_ = 0;
};

}  // namespace kvext::cuda
