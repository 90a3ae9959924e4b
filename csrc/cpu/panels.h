// What the dense and the quantised linear kernels share. Both take the tokens in tiles, and the
// outputs in panels of 32.
#pragma once

#include <numeric>

#include "cpu/simd/simd.h"

namespace kvext::cpu {
namespace {

// The weights are read in order, so prefetch those 4 KiB ahead.
template <int kBytes>
inline void prefetch_ahead(const void* now) {
  KVEXT_UNROLL
  for (int byte = 0; byte < kBytes; byte += 64) {
    __builtin_prefetch(static_cast<const char*>(now) + 4096 + byte);
  }
}

// Returns a size that cuts the tokens into even tiles. A small last tile would have too few
// independent sums to hide their latency.
inline int tile_size(int n_tokens, int most) {
  return n_tokens ? ceil_div(n_tokens, ceil_div(n_tokens, most)) : 1;
}

// One matrix and the tokens that it multiplies: a whole Linear, or one expert's part of it.
struct Product : Linear {
  const int* tokens = nullptr;  // null means tokens 0, 1, 2 and so on
  int n_before = 0;             // tokens of other products, which come first in the scratch memory
  int tile = 1, n_bands = 1;
  int64_t first_tile = 0, first_task = 0;

  const float* x_of(int index) const {
    return x.at<float>(tokens ? tokens[index] / x_repeats : index);
  }
  float* out_of(int index) const { return out.at<float>(tokens ? tokens[index] : index); }
  int n_tiles() const { return ceil_div(n_tokens, tile); }

  // Narrows the weights and the bias to that expert's.
  void select_expert(int expert) {
    const int64_t n_skipped = int64_t{expert} * n_panels();
    if (bias) bias += n_skipped * kPanelWidth;
    if (dense) {
      dense = static_cast<const char*>(dense) + n_skipped * kPanelWidth * n_inputs * size_of(dtype);
      return;
    }
    const int in_first = std::min<int64_t>(n_skipped, first.n_panels);
    first.data = first.panel(in_first), first.n_panels -= in_first;
    rest.data = rest.panel(n_skipped - in_first);
  }
};

// Cuts a Linear into tasks. A band is as many tiles of tokens as fit in L2. Each panel of weights
// is read from memory once for each band.
class Products {
 public:
  Products(const Linear& whole, int most_tokens, int64_t token_bytes, int64_t panel_bytes)
      : per_task(ceil_div(kTaskBytes, panel_bytes)),
        per_band(ceil_div(whole.n_panels(), per_task)),
        whole_(whole),
        most_tokens_(most_tokens),
        band_tokens_(std::max<int64_t>(48, kBandBytes / token_bytes)) {}

  void plan() {
    all_.clear(), n_tiles = n_tasks = 0;
    if (!whole_.experts) return add({whole_});
    tokens_.resize(whole_.n_tokens);
    std::iota(tokens_.begin(), tokens_.end(), 0);
    const auto key = [&](int token) { return std::pair(whole_.expert_of(token), token); };
    std::sort(tokens_.begin(), tokens_.end(), [&](int a, int b) { return key(a) < key(b); });
    for (int first = 0, end = 0; first < whole_.n_tokens; first = end) {
      const int expert = whole_.expert_of(tokens_[first]);
      while (end < whole_.n_tokens && whole_.expert_of(tokens_[end]) == expert) ++end;
      Product product{whole_, &tokens_[first], first};
      product.n_tokens = end - first, product.select_expert(expert);
      add(product);
    }
  }

  // Returns the product that has that tile or task.
  const Product& with(int64_t Product::* first, int64_t index) const {
    const auto starts_later = [&](int64_t i, const Product& p) { return i < p.*first; };
    return std::upper_bound(all_.begin(), all_.end(), index, starts_later)[-1];
  }

  const int per_task, per_band;  // the panels in a task, and the tasks in a band
  int64_t n_tiles = 0, n_tasks = 0;

 private:
  static constexpr int64_t kBandBytes = 256 << 10, kTaskBytes = 32 << 10;

  void add(Product p) {
    p.tile = tile_size(p.n_tokens, most_tokens_);
    p.n_bands = ceil_div(p.n_tiles(), band_tokens_ / p.tile);
    p.first_tile = n_tiles, p.first_task = n_tasks;
    n_tiles += p.n_tiles(), n_tasks += int64_t{p.n_bands} * per_band;
    all_.push_back(p);
  }

  Linear whole_;
  int most_tokens_;
  int64_t band_tokens_;
  std::vector<Product> all_;
  std::vector<int> tokens_;
};

// Adds the stages of a Linear. The first calls pack(product, x, first_token, n_tokens) for each
// tile, unless `packs` is false. The second calls multiply(product, x, panel, first_token,
// n_tokens) for each panel and tile. `x` is the tile's scratch memory, which has `token_bytes` for
// each token.
template <class Pack, class Multiply>
void add_products(Program& program, const Linear& l, int most_tokens, int64_t token_bytes,
                  int64_t panel_bytes, bool packs, Pack pack, Multiply multiply) {
  const auto all = std::make_shared<Products>(l, most_tokens, token_bytes, panel_bytes);
  Scratch* scratch = &program.scratch;
  scratch->reserve(l.n_tokens * token_bytes);
  const auto tile_at = [=](const Product& p, int token) {
    return scratch->as<char>() + (p.n_before + token) * token_bytes;
  };
  l.experts ? program.add(1, [=](int64_t) { all->plan(); }) : all->plan();
  const auto pack_tile = [=](int64_t index) {
    const Product& p = all->with(&Product::first_tile, index);
    const int token = (index - p.first_tile) * p.tile;
    pack(p, tile_at(p, token), token, std::min(p.tile, p.n_tokens - token));
  };
  if (packs && l.experts) program.add_counted([=] { return all->n_tiles; }, pack_tile);
  if (packs && !l.experts) program.add(all->n_tiles, pack_tile);
  program.add_counted(
      [=] { return all->n_tasks; },
      [=](int64_t task) {
        const Product& p = all->with(&Product::first_task, task);
        const int64_t band = (task - p.first_task) / all->per_band;
        const auto edge = [&](int64_t at) { return int(at * p.n_tiles() / p.n_bands * p.tile); };
        const int first = (task - p.first_task) % all->per_band * all->per_task;
        const int begin = edge(band), end = edge(band + 1);
        for (int panel = first; panel < std::min(p.n_panels(), first + all->per_task); ++panel) {
          for (int token = begin; token < end; token += p.tile) {
            multiply(p, tile_at(p, token), panel, token, std::min(p.tile, p.n_tokens - token));
          }
        }
      });
}

// Calls body(n_tokens, n_vectors, first_lane) until a panel's outputs are covered, with as many
// vectors at a time as the registers allow.
template <int kMostTokens, class Body>
inline void across_panel(int n_tokens, Body body) {
  with_count<kMostTokens>(n_tokens, [&](auto count) {
    // Only NEON has enough registers, and short enough vectors, to give one token eight vectors.
    constexpr int kMostVectors = count <= kMostTokens / 12 ? 8 : count <= kMostTokens / 3 ? 4 : 2;
    constexpr int kVectors = std::min(kPanelWidth / kLanes, kMostVectors);
    for (int lane = 0; lane < kPanelWidth; lane += kVectors * kLanes) {
      body(count, std::integral_constant<int, kVectors>{}, lane);
    }
  });
}

// `sums` is [n_tokens, n_vectors]. The last panel may extend past the last output.
inline void store_outputs(const Product& p, const Vec* sums, int n_tokens, int n_vectors,
                          int first_token, int output) {
  for (int v = 0; v < n_vectors && output < p.n_outputs; ++v, output += kLanes) {
    const int n = p.n_outputs - output;
    const Vec bias = p.bias ? load(p.bias + output, n) : Vec{};
    for (int t = 0; t < n_tokens; ++t) {
      if (p.mask && !p.mask[first_token + t]) continue;
      float* out = p.out_of(first_token + t) + output;
      store(out, sums[t * n_vectors + v] + (p.adds ? bias + load(out, n) : bias), n);
    }
  }
}

}  // namespace
}  // namespace kvext::cpu
