#include "cuda/program.h"

#include <algorithm>

namespace kvext::cuda {
namespace {

bool same(const Heads& a, const Heads& b) {
  return a.data == b.data && a.token_stride == b.token_stride && a.head_stride == b.head_stride &&
         a.dtype == b.dtype;
}

bool is_in_place(const Norm* norm, const Heads& heads, int n_heads, const Append& append) {
  return norm && !norm->residual && same(norm->x, heads) && same(norm->out, heads) &&
         norm->n_tokens == append.n_tokens && norm->n_heads == n_heads &&
         norm->width == append.pool.head_dim;
}

}  // namespace

Program::Program(int device, FastPaths fast, Workspace workspace, std::uintptr_t counter)
    : device_(device),
      fast_(fast),
      workspace_(std::move(workspace)),
      counter_(reinterpret_cast<unsigned*>(counter)) {}

template <class Kind>
const Kind* Program::joinable(size_t back) const {
  return fast_.fusion && back <= kernels_.size() ? std::get_if<Kind>(&*(kernels_.end() - back))
                                                 : nullptr;
}

const FusedLinear* Program::writer_of(const Heads& x, int n_tokens, int width) const {
  const FusedLinear* l = joinable<FusedLinear>();
  const bool is_writer = l && !l->activates && !l->residual && same(l->out, x) &&
                         l->n_tokens == n_tokens && l->n_outputs == width;
  return is_writer ? l : nullptr;
}

void Program::add(const Linear& linear) {
  FusedLinear fused{linear};
  const Norm* norm = joinable<Norm>();
  const bool norm_writes_x = norm && norm->weight && norm->n_heads == 1 &&
                             same(norm->out, linear.x) && norm->width == linear.n_inputs &&
                             norm->n_tokens == linear.n_tokens / linear.x_repeats;
  if (!norm_writes_x || !converts_inputs(linear, fast_)) return keep(fused);
  fused.input_norm = *norm;
  keep(fused, 1);
}

void Program::add(const Activate& a) {
  const bool is_gated = a.kind != Activation::kGeluTanh;
  const FusedLinear* l = writer_of(a.x, a.n_tokens, a.width * (1 + is_gated));
  const bool is_joined =
      a.up.data == a.x.data + a.width * size_of(a.x.dtype) && a.up.token_stride == a.x.token_stride;
  if (!l || !is_joined || a.n_heads != 1 || a.out.data == l->x.data) return keep(a);
  // A lane reads the codes of four neighbouring outputs at once, and a warp reads only one format.
  // So a gate cannot be fused if its width is not a multiple of 4, or if the matrix has two
  // formats.
  if (is_gated && !l->dense && (a.width % 4 || (l->first.n_panels && l->rest.n_panels))) {
    return keep(a);
  }
  FusedLinear fused = *l;
  fused.activates = true;
  fused.activate = a;
  keep(fused, 1);
}

void Program::add(const Norm& n) {
  const FusedLinear* l = writer_of(n.x, n.n_tokens, n.width);
  const bool adds_to_residual = n.residual && n.n_heads == 1 && n.weight && n.residual_scale == 1;
  if (!l || l->experts || !adds_to_residual || l->x.at<float>(0) == n.residual) return keep(n);
  FusedLinear fused = *l;
  fused.residual = n.residual;
  Norm of_residual = n;
  of_residual.x.data = nullptr;
  // If this Linear converts its inputs, the next one probably does too, and the norm can be fused
  // into that conversion at no cost. An adapter's Linear, which adds to its output, has blocks that
  // are too small for a norm.
  const bool is_in_last_block =
      counter_ && n.n_tokens <= kMostFusedTokens && !converts_inputs(fused, fast_) && !fused.adds;
  if (is_in_last_block) {
    fused.n_finished = counter_;
    fused.norm = of_residual;
  }
  keep(fused, 1);
  if (!is_in_last_block) keep(of_residual);
}

void Program::add(const RopeAppend& r) {
  const Norm *q = joinable<Norm>(2), *k = joinable<Norm>(1);
  const Append& a = r.append;
  if (!is_in_place(q, r.q, r.n_heads, a) || !is_in_place(k, a.k, a.pool.n_kv_heads, a)) {
    return keep(FusedRopeAppend{r});
  }
  keep(FusedRopeAppend{r, *q, *k}, 2);
}

void Program::keep(const Kernel& kernel, int n_joined) {
  plan_.reset(), graph_.reset();
  kernels_.erase(kernels_.end() - n_joined, kernels_.end());
  kernels_.push_back(kernel);
}

void Program::clear() {
  plan_.reset(), graph_.reset();
  kernels_.clear();
}

Plan Program::planned() const {
  Plan plan(device_, fast_, workspace_address_);
  for (const Kernel& kernel : kernels_) {
    std::visit([&](const auto& k) { add_launches(plan, k); }, kernel);
    plan.free_scratch();
  }
  return plan;
}

void Program::run(std::uintptr_t stream) {
  const bool is_first_run = !plan_;
  if (is_first_run) plan_ = planned();
  // Programs share a workspace, so this one or another may have made it grow and move.
  const int64_t n_bytes = plan_->workspace_bytes();
  const std::uintptr_t address = n_bytes ? workspace_(n_bytes) : workspace_address_;
  if (address != workspace_address_) {
    graph_.reset(), plan_.reset();
    workspace_address_ = address;
    plan_ = planned();
  } else if (fast_.graphs && !graph_ && !is_first_run) {  // One run would not pay for a graph.
    graph_.emplace(plan_->launches, device_);
  }
  void* handle = reinterpret_cast<void*>(stream);
  graph_ ? graph_->launch(handle) : launch_plainly(plan_->launches, device_, handle);
}

}  // namespace kvext::cuda
