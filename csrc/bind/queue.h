// A queue checks each kernel's arguments and adds the kernel to its device's program. An ordinary
// queue then runs the program at once. A recording queue keeps it, so that it can be replayed with
// no Python between kernels.
#pragma once

#include "bind/arguments.h"

namespace kvext::bind {

// Where a program runs: the number of threads on the CPU, or the stream's handle on CUDA.
using Where = std::uintptr_t;

template <class Device>
class Queue {
 public:
  // Without `where`, the queue records, and the caller must keep every recorded tensor alive.
  template <class... Settings>
  explicit Queue(std::optional<Where> where, Settings... settings)
      : device(std::move(settings)...), where_(where) {}

  template <class Kernel>
  void submit(const Kernel& kernel) {
    if (!where_) return device.add(kernel);
    device.check(kernel);
    device.clear();
    device.add(kernel);
    device.run(*where_);
  }

  Device device;

 private:
  std::optional<Where> where_;
};

// Defines the Python method `name`, which checks its arguments with `describe` and submits the
// resulting kernel to the queue.
template <class Queue, class Description, class... Arguments>
void def_kernel(py::class_<Queue>& queue, const char* name,
                Description (*describe)(Target, Arguments...)) {
  queue.def(name, [describe](Queue& self, Arguments... arguments) {
    self.submit(describe(self.device.target(), arguments...));
  });
}

// Defines the module's Queue class, with the kernels that both devices have.
template <class Device, class... Settings>
py::class_<Queue<Device>> def_queue(py::module_& module) {
  py::class_<Queue<Device>> queue(module, "Queue", py::module_local());
  queue.def(py::init<std::optional<Where>, Settings...>());
  queue.def("replay", [](Queue<Device>& self, Where where) { self.device.run(where); });
  def_kernel(queue, "append", append);
  def_kernel(queue, "rope_append", rope_append);
  def_kernel(queue, "checked_rope_append", checked_rope_append);
  def_kernel(queue, "compact", compact);
  def_kernel(queue, "attention", attention);
  def_kernel(queue, "capped_attention", capped_attention);
  def_kernel(queue, "norm", norm);
  def_kernel(queue, "activate", activate);
  def_kernel(queue, "linear", linear);
  def_kernel(queue, "add_linear", add_linear);
  def_kernel(queue, "look_up", look_up);
  def_kernel(queue, "expert_linear", expert_linear);
  def_kernel(queue, "route", route);
  def_kernel(queue, "mix", mix);
  def_kernel(queue, "convolve", convolve);
  def_kernel(queue, "delta_rule", delta_rule);
  return queue;
}

}  // namespace kvext::bind
