#include "cpu/program.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

#include "cpu/system.h"

namespace kvext::cpu {
namespace {

struct alignas(64) Counter {
  std::atomic<int64_t> value{0};
};

bool has_reached(const Counter& counter, int64_t value) {
  return counter.value.load(std::memory_order_acquire) >= value;
}

// A stage lasts microseconds, so this spins. But cores are often shared, so it soon yields.
void wait_until(const Counter& counter, int64_t value) {
  for (int spins = 0; !has_reached(counter, value); ++spins) {
    if (spins > 2000) std::this_thread::yield();
    spin_once();
  }
}

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

void Scratch::reserve(int64_t bytes) {
  if (bytes <= bytes_) return;
  lines_.reset(new Line[ceil_div(bytes, sizeof(Line))]);
  bytes_ = bytes;
}

void* task_scratch(int64_t bytes) {
  thread_local Scratch scratch;
  scratch.reserve(bytes);
  return scratch.as<void>();
}

void Program::add_counted(std::function<int64_t()> count, Task task, Reads reads) {
  stages_.push_back({std::move(count), std::move(task), std::move(reads)});
}

void Program::add(int64_t n_tasks, Task task) {
  // Merge consecutive stages of one task each, so that the threads need not wait between them.
  if (n_tasks == 1 && !stages_.empty() && stages_.back().is_single) {
    Task& last = stages_.back().task;
    last = [before = std::move(last), task = std::move(task)](int64_t) { before(0), task(0); };
    return;
  }
  add_counted([n_tasks] { return n_tasks; }, std::move(task));
  stages_.back().is_single = n_tasks == 1;
}

void Program::add_items(int64_t n_items, int64_t item_bytes, Task each) {
  constexpr int64_t kTaskBytes = 32 << 10;
  const int64_t per_task = ceil_div(kTaskBytes, std::max<int64_t>(item_bytes, 1));
  add(ceil_div(n_items, per_task), [=, each = std::move(each)](int64_t task) {
    const int64_t end = std::min(n_items, (task + 1) * per_task);
    for (int64_t item = task * per_task; item < end; ++item) each(item);
  });
}

std::vector<int64_t> Program::task_counts() const {
  std::vector<int64_t> counts;
  for (const Stage& stage : stages_) counts.push_back(stage.count());
  return counts;
}

std::vector<StageTime> Program::profile(int n_threads) {
  std::vector<Stamps> stamps(n_threads * stages_.size());
  double start = now();
  run_stages(n_threads, stamps.data());
  std::vector<StageTime> times;
  for (size_t index = 0; index < stages_.size(); ++index) {
    const auto of_thread = [&](int thread) { return stamps[thread * stages_.size() + index]; };
    const double end = of_thread(0).end;
    double waiting = 0;
    for (int thread = 0; thread < n_threads; ++thread) {
      waiting += (end - std::clamp(of_thread(thread).idle, start, end)) / n_threads;
    }
    const Reads& reads = stages_[index].reads;
    times.push_back({reads.name, reads.bytes, end - start, waiting});
    start = end;
  }
  return times;
}

// Each thread takes its own run of a stage's tasks, so that it streams through memory, and then
// helps the others. A stage ends when its tasks are done, not when all threads have arrived: a
// thread that has lost its core holds up no one unless it holds a task.
void Program::run_stages(int n_threads, Stamps* stamps) {
  n_threads_ = n_threads;
  // For each stage: how far each thread's run has been taken, then the tasks finished.
  std::vector<Counter> counters(stages_.size() * (n_threads + 1));
  std::atomic<bool> failed{false};
  std::exception_ptr error;

  // Returns how many tasks the stage has.
  const auto take_tasks = [&](size_t index, int thread) {
    const Stage& stage = stages_[index];
    Counter* taken = &counters[index * (n_threads + 1)];
    Counter& finished = taken[n_threads];
    const int64_t n_tasks = stage.count();
    int64_t n_done = 0;
    for (int distance = 0; distance < n_threads; ++distance) {
      const int owner = (thread + distance) % n_threads;
      const int64_t first = ceil_div(n_tasks * owner, n_threads);
      const int64_t size = ceil_div(n_tasks * (owner + 1), n_threads) - first;
      if (size == 0) continue;
      std::atomic<int64_t>& next = taken[owner].value;
      for (int64_t task; next.load(std::memory_order_relaxed) < size && (task = next++) < size;) {
        try {
          if (!failed.load(std::memory_order_relaxed)) stage.task(first + task);
        } catch (...) {
          if (!failed.exchange(true)) error = std::current_exception();
        }
        ++n_done;
      }
    }
    if (n_done) finished.value.fetch_add(n_done, std::memory_order_release);
    return n_tasks;
  };
  run_team(n_threads, [&](int thread) {
    size_t warmed = 0;  // the next stage that can be warmed
    int piece = 0;
    bool has_more = true;
    for (size_t index = 0; index < stages_.size(); ++index) {
      const int64_t n_tasks = take_tasks(index, thread);
      const Counter& finished = counters[index * (n_threads + 1) + n_threads];
      Stamps* stamp = stamps ? &stamps[thread * stages_.size() + index] : nullptr;
      if (stamp) stamp->idle = now();
      if (warmed <= index) {
        warmed = index + 1;
        while (warmed < stages_.size() && !stages_[warmed].reads.warm) ++warmed;
        piece = 0;
        has_more = warmed < stages_.size();
      }
      while (has_more && (piece == 0 || !has_reached(finished, n_tasks))) {
        has_more = stages_[warmed].reads.warm(thread, piece++);
      }
      wait_until(finished, n_tasks);
      if (stamp) stamp->end = now();
    }
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace kvext::cpu
