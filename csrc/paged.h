// Page addressing, shared by both back ends. Strides are in bytes and offsets are 64-bit.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define KVEXT_BOTH __host__ __device__
#define KVEXT_DEVICE __device__
#else
#define KVEXT_BOTH
#define KVEXT_DEVICE
#endif

namespace kvext {

using std::int32_t;
using std::int64_t;
using std::int8_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

constexpr int kMaxHeadDim = 512;
constexpr float kLargestHalf = 65504;  // float16's largest finite value

enum class Dtype { kFloat32, kFloat16, kBFloat16, kInt32, kInt8 };

KVEXT_BOTH inline int size_of(Dtype dtype) {
  if (dtype == Dtype::kInt8) return 1;
  return dtype == Dtype::kFloat16 || dtype == Dtype::kBFloat16 ? 2 : 4;
}

KVEXT_BOTH inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A strided view of activations [n_tokens, n_heads, width], with the last axis contiguous.
struct Heads {
  char* data;
  int64_t token_stride, head_stride;
  Dtype dtype;

  template <class T>
  KVEXT_BOTH T* at(int64_t token, int64_t head = 0) const {
    return reinterpret_cast<T*>(data + token * token_stride + head * head_stride);
  }
};

// K or V: [n_layers, n_pages, n_kv_heads, page_size, head_dim], with the last axis contiguous.
struct Pages {
  char* data;
  int64_t layer_stride, page_stride, head_stride, offset_stride;

  KVEXT_BOTH int64_t byte_offset(int64_t page, int64_t head, int64_t offset) const {
    return page * page_stride + head * head_stride + offset * offset_stride;
  }

  template <class T>
  KVEXT_BOTH T* at(int64_t page, int64_t head, int64_t offset, int64_t layer = 0) const {
    return reinterpret_cast<T*>(data + layer * layer_stride + byte_offset(page, head, offset));
  }
};

// The pages of K and V that a kernel reads or writes.
struct Pool {
  Pages k, v;
  Dtype dtype;
  int n_layers, n_pages, n_kv_heads, page_size, head_dim;
  // With int8 pages, a value is its code times a float scale, of which each token has one for each
  // head. The scales are [n_pages, n_kv_heads, page_size], with the last axis contiguous.
  char *k_scales = nullptr, *v_scales = nullptr;
  int64_t scales_page_stride = 0, scales_head_stride = 0;

  KVEXT_BOTH int64_t n_slots() const { return int64_t{n_pages} * page_size; }
  KVEXT_BOTH int head_bytes() const { return head_dim * size_of(dtype); }
  KVEXT_BOTH bool has_slot(int slot) const { return slot >= 0 && slot < n_slots(); }
  KVEXT_BOTH bool has_page(int page) const { return page >= 0 && page < n_pages; }

  template <class T>
  KVEXT_BOTH T* at_slot(bool is_v, int slot, int64_t head, int64_t layer = 0) const {
    const Pages pages = is_v ? v : k;
    return pages.at<T>(slot / page_size, head, slot % page_size, layer);
  }

  KVEXT_BOTH int64_t scale_offset(int64_t page, int64_t head, int64_t offset) const {
    return page * scales_page_stride + head * scales_head_stride + offset * int{sizeof(float)};
  }

  KVEXT_BOTH float* scale_at(bool is_v, int64_t byte_offset) const {
    return reinterpret_cast<float*>((is_v ? v_scales : k_scales) + byte_offset);
  }

  KVEXT_BOTH float* scale_of_slot(bool is_v, int slot, int64_t head) const {
    return scale_at(is_v, scale_offset(slot / page_size, head, slot % page_size));
  }
};

}  // namespace kvext
