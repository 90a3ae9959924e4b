#include "bind/arguments.h"

#include <cmath>

namespace kvext::bind {
namespace {

enum class Use { kRead, kWrite, kWriteLayers };

Pool pool_of(Target target, py::handle k_pages, py::handle v_pages, Use use, bool is_int8 = false) {
  const Tensor k(k_pages, "k_pages", target), v(v_pages, "v_pages", target);
  const int first = use == Use::kWriteLayers && k.shape.size() == 5;
  const char* axes = first ? "[n_layers, n_pages, n_kv_heads, page_size, head_dim]"
                           : "[n_pages, n_kv_heads, page_size, head_dim]";
  (is_int8 ? k.typed({Dtype::kInt8}) : k.floating())
      .shaped(std::vector<int64_t>(first + 4, kAny), axes)
      .aligned();
  v.typed({k.dtype}).shaped(k.shape, axes).aligned();
  if (use != Use::kRead) k.writable(), v.writable();

  const int n_kv_heads = k.size(first + 1), page_size = k.size(first + 2);
  const int head_dim = k.size(first + 3);
  if (head_dim == 0 || head_dim % 8 != 0 || head_dim > kMaxHeadDim) {
    refuse("k_pages has head_dim " + std::to_string(head_dim) +
           ", but it must be a multiple of 8, from 8 to " + std::to_string(kMaxHeadDim));
  }
  if (n_kv_heads == 0 || page_size == 0) {
    refuse("k_pages has n_kv_heads or page_size 0, but both must be at least 1");
  }
  const auto pages = [first](const Tensor& t) {
    return Pages{t.data, first ? t.byte_stride(0) : 0, t.byte_stride(first),
                 t.byte_stride(first + 1), t.byte_stride(first + 2)};
  };
  return {pages(k),      pages(v),   k.dtype,   first ? k.size(0) : 1,
          k.size(first), n_kv_heads, page_size, head_dim};
}

// Like `pool_of`, but K and V may also be int8, each given as a tuple of its codes and its scales.
Pool scaled_pool_of(Target target, py::handle k_pages, py::handle v_pages, Use use) {
  if (!py::isinstance<py::tuple>(k_pages)) return pool_of(target, k_pages, v_pages, use);
  using Pair = std::array<py::object, 2>;
  const Pair k = k_pages.cast<Pair>(), v = v_pages.cast<Pair>();
  Pool pool = pool_of(target, k[0], v[0], use, true);
  const Tensor k_scales(k[1], "k_scales", target), v_scales(v[1], "v_scales", target);
  for (const Tensor* scales : {&k_scales, &v_scales}) {
    scales->typed({Dtype::kFloat32});
    scales->shaped({pool.n_pages, pool.n_kv_heads, pool.page_size, 1},
                   "[n_pages, n_kv_heads, page_size, 1]");
    if (pool.page_size > 1 && scales->strides[2] != 1) {
      refuse(std::string(scales->name) + " has a stride of " + std::to_string(scales->strides[2]) +
             " along page_size, but must have 1");
    }
    if (use != Use::kRead) scales->writable();
  }
  for (int axis : {0, 1}) {
    if (k_scales.size(axis) > 1 && v_scales.strides[axis] != k_scales.strides[axis]) {
      refuse("v_scales has a stride of " + std::to_string(v_scales.strides[axis]) + " on axis " +
             std::to_string(axis) + ", but must have the " +
             std::to_string(k_scales.strides[axis]) + " of k_scales");
    }
  }
  pool.k_scales = k_scales.data, pool.v_scales = v_scales.data;
  pool.scales_page_stride = k_scales.byte_stride(0);
  pool.scales_head_stride = k_scales.byte_stride(1);
  return pool;
}

Tensor indices(Target target, py::handle tensor, const char* name, int64_t count,
               const char* axes) {
  return Tensor(tensor, name, target).typed({Dtype::kInt32}).shaped({count}, axes).contiguous();
}

Append append_of(Target target, const Pool& pool, Dtype dtype, py::handle k_new, py::handle v_new,
                 py::handle slots) {
  const char* axes = "[n_tokens, n_kv_heads, head_dim]";
  const Tensor k(k_new, "k", target), v(v_new, "v", target);
  k.typed({dtype}).shaped({kAny, pool.n_kv_heads, pool.head_dim}, axes).aligned();
  v.typed({dtype}).shaped(k.shape, axes).aligned();
  return {pool, k.heads(), v.heads(),
          indices(target, slots, "slots", k.size(0), "[n_tokens]").as<int32_t>(), k.size(0)};
}

Tensor queries(Target target, py::handle tensor, const Pool& pool) {
  const Tensor q(tensor, "q", target);
  pool.dtype == Dtype::kInt8 ? q.floating() : q.typed({pool.dtype, Dtype::kFloat32});
  q.shaped({kAny, kAny, pool.head_dim}, "[n_rows, n_heads, head_dim]").aligned();
  if (q.size(1) == 0 || q.size(1) % pool.n_kv_heads != 0) {
    refuse("q has " + std::to_string(q.size(1)) + " heads, but must have a multiple of the " +
           std::to_string(pool.n_kv_heads) + " KV heads");
  }
  return q;
}

}  // namespace

float* floats_or_null(Target target, py::handle tensor, const char* name,
                      const std::vector<int64_t>& shape, const char* axes) {
  if (tensor.is_none()) return nullptr;
  const Tensor floats(tensor, name, target);
  return floats.typed({Dtype::kFloat32}).shaped(shape, axes).contiguous().as<float>();
}

Append append(Target target, py::handle k_pages, py::handle v_pages, py::handle k, py::handle v,
              py::handle slots) {
  const Pool pool = pool_of(target, k_pages, v_pages, Use::kWrite);
  return append_of(target, pool, pool.dtype, k, v, slots);
}

RopeAppend rope_append(Target target, py::handle k_pages, py::handle v_pages, py::handle q_new,
                       py::handle k, py::handle v, py::handle slots, py::handle angles) {
  const Pool pool = scaled_pool_of(target, k_pages, v_pages, Use::kWrite);
  const Tensor q = queries(target, q_new, pool), rotation(angles, "rotation", target);
  const Append append = append_of(target, pool, q.dtype, k, v, slots);
  q.shaped({append.n_tokens, kAny, kAny}, "[n_tokens, n_heads, head_dim]").writable();
  rotation.typed({Dtype::kFloat32}).shaped({q.size(0), 2, kAny}, "[n_tokens, 2, n_pairs]");
  if (rotation.size(2) > pool.head_dim / 2) refuse("rotation has more pairs than a head");
  return {append, q.heads(), rotation.contiguous().as<float>(), q.size(1), rotation.size(2)};
}

RopeAppend checked_rope_append(Target target, py::handle k_pages, py::handle v_pages, py::handle q,
                               py::handle k, py::handle v, py::handle slots, py::handle rotation,
                               py::handle overflowed) {
  RopeAppend r = rope_append(target, k_pages, v_pages, q, k, v, slots, rotation);
  r.overflowed = indices(target, overflowed, "overflowed", 1, "[1]").as<int32_t>();
  return r;
}

Compact compact(Target target, py::handle k_pages, py::handle v_pages, py::handle src_slots,
                py::handle dst_slots) {
  const Pool pool = pool_of(target, k_pages, v_pages, Use::kWriteLayers);
  const Tensor src = indices(target, src_slots, "src_slots", kAny, "[n_moves]");
  const Tensor dst = indices(target, dst_slots, "dst_slots", src.size(0), "[n_moves]");
  return {pool, src.as<int32_t>(), dst.as<int32_t>(), src.size(0)};
}

Attention attention(Target target, py::handle result, py::handle lse, py::handle q_new,
                    py::handle k_pages, py::handle v_pages, py::handle page_table,
                    py::handle kv_lens, py::handle kv_starts, py::handle rows,
                    std::optional<float> scale, int window,
                    std::optional<std::array<int, 4>> sparsity, py::handle sinks) {
  Attention a{};
  a.pool = scaled_pool_of(target, k_pages, v_pages, Use::kRead);
  const Tensor q = queries(target, q_new, a.pool), out(result, "out", target);
  out.floating().shaped(q.shape, "[n_rows, n_heads, head_dim]").aligned().writable();
  a.q = q.heads(), a.out = out.heads(), a.n_tokens = q.size(0), a.n_heads = q.size(1);
  a.lse = floats_or_null(target, lse, "lse", {a.n_tokens, a.n_heads}, "[n_rows, n_heads]");

  const Tensor table(page_table, "page_table", target);
  table.typed({Dtype::kInt32});
  table.shaped({rows.is_none() ? a.n_tokens : kAny, kAny}, "[n_rows, max_pages]");
  if (table.last_axis_contiguous().size(1) == 0 && a.n_tokens > 0) {
    refuse("page_table has 0 columns, but must have at least 1");
  }
  a.page_table = table.as<int32_t>(), a.table_stride = table.strides[0];
  a.n_rows = table.size(0), a.table_width = table.size(1);

  const auto per_token = [&](py::handle tensor, const char* name) {
    return indices(target, tensor, name, a.n_tokens, "[n_rows]").as<int32_t>();
  };
  // If the tokens are no causal chain, the lengths come as (kv_lens, kv_ends, seen, seen_starts).
  using Four = std::array<py::object, 4>;
  const auto [lengths, ends, seen, seen_starts] =
      py::isinstance<py::tuple>(kv_lens)
          ? kv_lens.cast<Four>()
          : Four{py::reinterpret_borrow<py::object>(kv_lens), py::none(), py::none(), py::none()};
  a.kv_lens = per_token(lengths, "kv_lens");
  a.kv_ends = ends.is_none() ? nullptr : per_token(ends, "kv_ends");
  if (!seen.is_none()) {
    const Tensor words(seen, "seen", target);
    words.typed({Dtype::kInt32}).shaped({a.n_tokens, kAny}, "[n_tokens, n_words]").contiguous();
    if (words.size(1) == 0) refuse("seen has 0 words for each token, but must have at least 1");
    a.seen = words.as<uint32_t>(), a.n_seen_words = words.size(1);
    a.seen_starts = per_token(seen_starts, "seen_starts");
  }
  a.kv_starts = kv_starts.is_none() ? nullptr : per_token(kv_starts, "kv_starts");
  a.rows = rows.is_none() ? nullptr : per_token(rows, "rows");
  a.sinks = floats_or_null(target, sinks, "sinks", {a.n_heads}, "[n_heads]");
  a.window = window;
  a.scale = scale.value_or(1 / std::sqrt(float(a.pool.head_dim)));
  if (sparsity) {
    const auto [block_size, local_blocks, stride, head_step] = *sparsity;
    if (block_size < 1 || stride < 1) refuse("sparsity needs a positive block size and stride");
    a.sparsity = {block_size, local_blocks, stride, head_step};
  }
  return a;
}

Attention capped_attention(Target target, py::handle out, py::handle q, py::handle k_pages,
                           py::handle v_pages, py::handle page_table, py::handle kv_lens,
                           py::handle rows, float scale, int window, float score_cap) {
  if (!(score_cap > 0 && score_cap <= 1e30f)) refuse("score_cap must be above 0, and at most 1e30");
  const py::none none;
  Attention a = attention(target, out, none, q, k_pages, v_pages, page_table, kv_lens, none, rows,
                          scale, window, std::nullopt, none);
  a.score_cap = score_cap;
  return a;
}

Norm norm(Target target, py::handle result, py::handle input, py::handle residual,
          py::handle weight, py::handle bias, float eps, bool centered, float residual_scale) {
  const Tensor x(input, "x", target), out(result, "out", target);
  const bool per_head = x.shape.size() == 3;
  const char* axes = per_head ? "[n_tokens, n_heads, width]" : "[n_tokens, width]";
  x.floating().shaped(std::vector<int64_t>(2 + per_head, kAny), axes).last_axis_contiguous();
  out.typed({x.dtype}).shaped(x.shape, axes).last_axis_contiguous().writable();
  if (weight.is_none() && residual.is_none()) refuse("a norm needs a weight or a residual");
  const int width = x.size(1 + per_head);
  return {out.heads(),
          x.heads(),
          floats_or_null(target, residual, "residual", x.shape, axes),
          floats_or_null(target, weight, "weight", {width}, "[width]"),
          floats_or_null(target, bias, "bias", {width}, "[width]"),
          x.size(0),
          per_head ? x.size(1) : 1,
          width,
          eps,
          centered,
          residual_scale};
}

// If `ups` is None, a gated activation takes `up` from the second half of x.
Activate activate(Target target, py::handle result, py::handle input, const std::string& name,
                  float limit, py::handle ups) {
  const auto kind = named<Activation>(
      "activation", name,
      {"gated_silu", "gelu_tanh", "gegelu", "gated_gelu", "gated_sigmoid", "product"});
  const Tensor x(input, "x", target), out(result, "out", target);
  const bool per_head = out.shape.size() == 3, is_joined = ups.is_none();
  out.floating().shaped(std::vector<int64_t>(2 + per_head, kAny), "[n_tokens, width]");
  const int width = out.last_axis_contiguous().writable().size(1 + per_head);
  std::vector<int64_t> inputs = out.shape;
  if (is_joined && kind != Activation::kGeluTanh) inputs.back() *= 2;
  // A gate may come from a layer that keeps float32 q, k and v.
  x.typed({out.dtype, is_joined ? out.dtype : Dtype::kFloat32});
  x.shaped(inputs, "[n_tokens, inputs]").last_axis_contiguous();
  Heads up = x.heads();
  if (is_joined) {
    up.data += int64_t{width} * size_of(up.dtype);
  } else {
    const Tensor given(ups, "up", target);
    up =
        given.typed({out.dtype}).shaped(inputs, "[n_tokens, width]").last_axis_contiguous().heads();
  }
  return {out.heads(), x.heads(), up, out.size(0), per_head ? out.size(1) : 1, width, kind, limit};
}

}  // namespace kvext::bind
