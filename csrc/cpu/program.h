// A list of stages, each a set of independent tasks, run in order by one team of threads.
// A whole decode step is one program, so it costs one Python call and one parallel region.
#pragma once

#include <functional>
#include <memory>
#include <string>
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

// What a stage reads from memory. Only the stages that read weights or K/V say so.
struct Reads {
  const char* name = "";
  int64_t bytes = 0;  // 0 if the stage does not know
  // Prefetches one small piece of what a thread will read first, and returns whether there are
  // more. A thread calls it while it waits for the stages before. It may be empty.
  std::function<bool(int thread, int piece)> warm;
};

// Where a stage's time went.
struct StageTime {
  std::string name;
  int64_t bytes;
  double seconds;  // from the end of the stage before
  double waiting;  // of those, how long the average thread had no task
};

class Program {
 public:
  using Task = std::function<void(int64_t)>;

  // `count` is called when the stage is reached, so it may depend on earlier stages.
  void add_counted(std::function<int64_t()> count, Task task, Reads reads = {});
  void add(int64_t n_tasks, Task task);
  // Calls `each` for every item, in tasks large enough to be worth handing out.
  void add_items(int64_t n_items, int64_t item_bytes, Task each);

  void run(int n_threads) { run_stages(n_threads, nullptr); }
  // Runs the program, and times each stage.
  std::vector<StageTime> profile(int n_threads);
  // Returns how many tasks each stage had in the last run.
  std::vector<int64_t> task_counts() const;
  void clear() { stages_.clear(); }

  // Returns the threads of the current run. Each starts on its own equal share of a stage's tasks.
  int n_threads() const { return n_threads_; }

  // Passes data between one kernel's stages. It may move until the program runs.
  Scratch scratch;

 private:
  struct Stage {
    std::function<int64_t()> count;
    Task task;
    Reads reads;
    bool is_single = false;
  };
  // When one thread ran out of a stage's tasks, and when it saw the stage end.
  struct Stamps {
    double idle, end;
  };

  // `stamps` is [n_threads, n_stages], or null.
  void run_stages(int n_threads, Stamps* stamps);

  std::vector<Stage> stages_;
  int n_threads_ = 1;
};

}  // namespace kvext::cpu
