// A queue checks each kernel's arguments and adds the kernel to its device's program. It then runs
// the program at once or, if it records, keeps it to be replayed with no Python between kernels.
#pragma once

#include "bind/arguments.h"

namespace kvext::bind {

// How a device runs a program: on that many threads of the CPU, or on that CUDA stream.
using Where = std::uintptr_t;

template <class Device>
class Queue {
 public:
  // Without `where` it records, and the caller keeps every tensor alive.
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

// Binds `name`: check the arguments with `describe`, then hand the result to the queue.
template <class Queue, class Description, class... Arguments>
void def_kernel(py::class_<Queue>& queue, const char* name,
                Description (*describe)(Target, Arguments...)) {
  queue.def(name, [describe](Queue& self, Arguments... arguments) {
    self.submit(describe(self.device.target(), arguments...));
  });
}

// The same for a kernel whose last argument may be left out.
template <class Queue, class Description, class... Arguments, class Last, size_t... kOthers>
void def_kernel(py::class_<Queue>& queue, const char* name,
                Description (*describe)(Target, Arguments...), Last last,
                std::index_sequence<kOthers...>) {
  static_assert(sizeof...(kOthers) + 1 == sizeof...(Arguments));
  const auto submit = [describe](Queue& self, Arguments... arguments) {
    self.submit(describe(self.device.target(), arguments...));
  };
  queue.def(name, submit, (void(kOthers), py::arg())..., py::arg("last") = last);
}

// The module's Queue, with the kernels that both devices have.
template <class Device, class... Settings>
py::class_<Queue<Device>> def_queue(py::module_& module) {
  py::class_<Queue<Device>> queue(module, "Queue", py::module_local());
  queue.def(py::init<std::optional<Where>, Settings...>());
  queue.def("replay", [](Queue<Device>& self, Where where) { self.device.run(where); });
  def_kernel(queue, "append", append);
  def_kernel(queue, "rope_append", rope_append);
  def_kernel(queue, "compact", compact);
  def_kernel(queue, "attention", attention, py::none(), std::make_index_sequence<12>());
  def_kernel(queue, "norm", norm, 1.0f, std::make_index_sequence<7>());
  def_kernel(queue, "activate", activate, py::none(), std::make_index_sequence<4>());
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
