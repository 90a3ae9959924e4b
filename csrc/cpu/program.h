// A list of stages, each a set of independent tasks, run in order by one team of threads.
// A whole decode step is one program, so it costs one Python call and one parallel region.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "paged.h"

namespace kvext::cpu {

// Uninitialised memory that is aligned to a cache line, and only grows.
class Scratch {
 public:
  void reserve(int64_t bytes);

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  int64_t bytes_ = 0;
};

// Returns memory that is private to the calling thread, and valid until its task ends.
void* task_scratch(int64_t bytes);

class Program {
 public:
  using Task = std::function<void(int64_t)>;

  // `count` is called when the stage is reached, so it may depend on earlier stages.
  void add_counted(std::function<int64_t()> count, Task task);
  void add(int64_t n_tasks, Task task);
  // Calls `each` for every item, in tasks large enough to be worth handing out.
  void add_items(int64_t n_items, int64_t item_bytes, Task each);

  void run(int n_threads);
  // Returns how many tasks each stage had in the last run.
  std::vector<int64_t> task_counts() const;
  void clear() { stages_.clear(); }

  // Passes data between one kernel's stages. It may move until the program runs.
  Scratch scratch;

 private:
  struct Stage {
    std::function<int64_t()> count;
    Task task;
    bool is_single = false;
  };
  std::vector<Stage> stages_;
};

}  // namespace kvext::cpu
