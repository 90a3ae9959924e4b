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

const Linear* Program::writer_of(const Heads& x, int n_tokens, int width) const {
  const FusedLinear* l = joinable<FusedLinear>();
  const bool is_writer = l && l->then == FusedLinear::Then::kNothing && !l->experts &&
                         same(l->out, x) && l->n_tokens == n_tokens && l->n_outputs == width &&
                         l->x.dtype == x.dtype;
  return is_writer ? l : nullptr;
}

void Program::add(const Linear& linear) { keep(FusedLinear{linear}); }

void Program::add(const Activate& a) {
  const bool is_gated = a.kind != Activation::kGeluTanh;
  const Linear* l = writer_of(a.x, a.n_tokens, a.width * (1 + is_gated));
  const bool is_joined =
      a.up.data == a.x.data + a.width * size_of(a.x.dtype) && a.up.token_stride == a.x.token_stride;
  if (!l || !is_joined || a.n_heads != 1 || a.out.data == l->x.data) return keep(a);
  // A lane reads four neighbouring outputs' codes at once, and a warp one format.
  if (is_gated && !l->dense && (a.width % 4 || (l->first.n_panels && l->rest.n_panels))) {
    return keep(a);
  }
  keep(FusedLinear{*l, FusedLinear::Then::kActivate, a}, 1);
}

void Program::add(const Norm& n) {
  const Linear* l = writer_of(n.x, n.n_tokens, n.width);
  const bool adds_to_residual = n.residual && n.n_heads == 1 && n.weight && n.residual_scale == 1;
  if (!l || !counter_ || !adds_to_residual || n.n_tokens > kMostFusedTokens ||
      l->x.at<float>(0) == n.residual) {
    return keep(n);
  }
  keep(FusedLinear{*l, FusedLinear::Then::kNorm, {}, n, counter_}, 1);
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
  const int64_t bytes = std::visit([](const auto& k) { return workspace_bytes(k); }, kernel);
  workspace_bytes_ = std::max(workspace_bytes_, bytes);
}

void Program::clear() {
  plan_.reset(), graph_.reset();
  kernels_.clear(), workspace_bytes_ = 0;
}

void Program::run(std::uintptr_t stream) {
  // Programs share a workspace, so another one may have made it grow and move.
  void* workspace = reinterpret_cast<void*>(workspace_bytes_ ? workspace_(workspace_bytes_) : 0);
  if (!plan_ || plan_->workspace != workspace) {
    Plan plan{fast_, workspace, {}};
    for (const Kernel& kernel : kernels_) {
      std::visit([&](const auto& k) { add_launches(plan, k); }, kernel);
    }
    graph_.reset(), plan_ = std::move(plan);
  } else if (fast_.graphs && !graph_) {  // so a program that runs once pays for no graph
    graph_.emplace(plan_->launches, device_);
  }
  void* handle = reinterpret_cast<void*>(stream);
  graph_ ? graph_->launch(handle) : launch_plainly(plan_->launches, device_, handle);
}

}  // namespace kvext::cuda
