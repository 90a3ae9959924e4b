// A list of kernels, launched in order on a stream. A whole decode step is one program, so it costs
// one Python call and, from its second run on, one launch of a graph.
#pragma once

#include <functional>
#include <optional>
#include <variant>

#include "cuda/kernels.h"

namespace kvext::cuda {

class Program {
 public:
  // Returns the address of device memory that the program may use while it runs. The address may
  // differ from call to call.
  using Workspace = std::function<std::uintptr_t(int64_t bytes)>;

  // `counter` is the address of four zero bytes on the device. If it is 0, no norm is fused into
  // the end of a linear kernel.
  Program(int device, FastPaths fast, Workspace workspace, std::uintptr_t counter);

  // These fuse the kernel with those before it, if one launch can give the same results.
  void add(const Linear&);
  void add(const Activate&);
  void add(const Norm&);
  void add(const RopeAppend&);

  template <class Kernel>
  void add(const Kernel& kernel) {
    keep(kernel);
  }

  void clear();
  void run(std::uintptr_t stream);

  int device() const { return device_; }
  int n_launches() const { return plan_ ? plan_->launches.size() : 0; }  // in the last run
  bool has_graph() const { return graph_.has_value(); }

 private:
  using Kernel = std::variant<Append, FusedRopeAppend, Compact, Attention, Norm, Activate,
                              FusedLinear, LookUp, Choose, Route, Mix, Convolve, DeltaRule>;

  // Adds a kernel, which replaces the last `n_joined` kernels.
  void keep(const Kernel&, int n_joined = 0);
  // Returns the kernel `back` places from the end, if it is of that kind and fusion is on.
  template <class Kind>
  const Kind* joinable(size_t back = 1) const;
  // Returns the last kernel, if it is a Linear that writes x and has nothing fused after it yet.
  const FusedLinear* writer_of(const Heads& x, int n_tokens, int width) const;
  Plan planned() const;

  int device_;
  FastPaths fast_;
  Workspace workspace_;
  unsigned* counter_;
  std::vector<Kernel> kernels_;
  std::uintptr_t workspace_address_ = 0;  // where the last run found it
  std::optional<Plan> plan_;
  std::optional<Graph> graph_;
};

}  // namespace kvext::cuda
