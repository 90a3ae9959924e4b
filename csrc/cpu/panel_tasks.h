// Cuts a dense or quantised Linear into tasks. Its tokens go in tiles, and its outputs in panels of
// 32.
#pragma once

#include <numeric>

#include "cpu/prefetch.h"
#include "cpu/simd/simd.h"

namespace kvext::cpu {
namespace {

// A core reads memory faster from a few distant places at once than from one. So a step of few
// tokens multiplies this many panels together.
constexpr int kStreams = 4;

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

  // Returns the first panel in the `rest` format. For a dense matrix, that is the number of panels.
  int first_of_rest() const { return dense ? n_panels() : std::min(first.n_panels, n_panels()); }

  int64_t bytes_of(int panel) const {
    return dense ? int64_t{n_inputs} * kPanelWidth * size_of(dtype) : blocks_of(panel).panel_bytes;
  }

  const char* data_of(int panel) const {
    return dense ? static_cast<const char*>(dense) + panel * bytes_of(0) : records_of(panel);
  }

  // Narrows the weights and the bias to that expert's.
  void select_expert(int expert) {
    const int64_t n_skipped = int64_t{expert} * n_panels();
    if (bias) bias += n_skipped * kPanelWidth;
    if (dense) {
      dense = static_cast<const char*>(dense) + n_skipped * bytes_of(0);
      return;
    }
    const int in_first = std::min<int64_t>(n_skipped, first.n_panels);
    first.data = first.panel(in_first), first.n_panels -= in_first;
    rest.data = rest.panel(n_skipped - in_first);
  }
};

// One tile of tokens, times up to kStreams panels of one format.
struct Pass {
  int first_panel;
  int panel_stride;  // The distance between streams, in panels. 0 marks a pass without streams.
  int n_panels;
  int first_token, n_tokens;
  // If several tiles multiply a panel, each prefetches its own part of the next panel.
  int part = 0, n_parts = 1;

  int panel(int stream) const { return first_panel + stream * panel_stride; }
};

// How the threads share some panels of one format, for a single tile of tokens. Each thread has a
// run of them, which it cuts into kStreams streams. A task takes the next panel of each stream.
struct Streams {
  int first_panel, n_panels, n_threads;

  int tasks_per_thread() const { return ceil_div(ceil_div(n_panels, n_threads), kStreams); }

  Pass pass(int thread, int task, int n_tokens) const {
    const int begin = ceil_div(int64_t{n_panels} * thread, n_threads) + task;
    const int end = ceil_div(int64_t{n_panels} * (thread + 1), n_threads);
    const int stride = tasks_per_thread();
    return {first_panel + begin, stride, int(ceil_div(std::max(end - begin, 0), stride)), 0,
            n_tokens};
  }
};

// Returns how many tasks each thread has in a product of one tile.
inline int tasks_per_thread(const Product& p, int n_threads) {
  const int n_first = p.first_of_rest();
  return Streams{0, n_first, n_threads}.tasks_per_thread() +
         Streams{n_first, p.n_panels() - n_first, n_threads}.tasks_per_thread();
}

// Returns the pass that is one of those tasks. It may have no panels.
inline Pass streamed_pass(const Product& p, int n_threads, int thread, int task) {
  const int n_first = p.first_of_rest();
  const Streams first{0, n_first, n_threads}, rest{n_first, p.n_panels() - n_first, n_threads};
  if (task < first.tasks_per_thread()) return first.pass(thread, task, p.n_tokens);
  return rest.pass(thread, task - first.tasks_per_thread(), p.n_tokens);
}

// Cuts a Linear into tasks. A product of one tile is read in streams. A larger one is cut into
// bands of as many tiles as fit in L2, and each band reads the weights once.
class Products {
 public:
  Products(const Linear& whole, int most_tokens, int64_t token_bytes)
      : whole_{whole},
        most_tokens_(most_tokens),
        band_tokens_(std::max<int64_t>(48, kBandBytes / token_bytes)),
        most_per_task_(ceil_div(kTaskBytes, whole_.bytes_of(0))) {
    if (!whole_.experts) add(whole_);
  }

  // Makes a product for each expert that some token chose.
  void sort_by_expert(int n_threads) {
    all_.clear(), n_tiles = 0;
    tokens_.resize(whole_.n_tokens);
    std::iota(tokens_.begin(), tokens_.end(), 0);
    const auto key = [&](int token) { return std::pair(whole_.expert_of(token), token); };
    std::sort(tokens_.begin(), tokens_.end(), [&](int a, int b) { return key(a) < key(b); });
    for (int first = 0, end = 0; first < whole_.n_tokens; first = end) {
      const int expert = whole_.expert_of(tokens_[first]);
      while (end < whole_.n_tokens && whole_.expert_of(tokens_[end]) == expert) ++end;
      Product product{whole_, &tokens_[first], first};
      product.n_tokens = end - first, product.select_expert(expert);
      product.first_task = n_tasks(n_threads);
      add(product);
    }
  }

  // Returns the product that has that tile.
  const Product& with_tile(int64_t index) const { return containing(&Product::first_tile, index); }

  int64_t n_tasks(int n_threads) const {
    return all_.empty() ? 0 : all_.back().first_task + tasks_of(all_.back(), n_threads);
  }

  // Calls body(product, pass) for each of a task's passes.
  template <class Body>
  void for_passes(int64_t task, int n_threads, Body body) const {
    const Product* p = &containing(&Product::first_task, task);
    task -= p->first_task;
    if (p->n_tokens == p->tile) {
      const int per_thread = tasks_per_thread(*p, n_threads);
      const Pass pass = streamed_pass(*p, n_threads, task / per_thread, task % per_thread);
      if (pass.n_panels) body(*p, pass);
      return;
    }
    const int per_task = panels_per_task(n_threads), per_band = ceil_div(p->n_panels(), per_task);
    const int64_t band = task / per_band;
    const int first_tile = band * p->n_tiles() / p->n_bands;
    const int n_parts = (band + 1) * p->n_tiles() / p->n_bands - first_tile;
    const int first = task % per_band * per_task;
    for (int panel = first; panel < std::min(p->n_panels(), first + per_task); ++panel) {
      for (int part = 0; part < n_parts; ++part) {
        const int token = (first_tile + part) * p->tile;
        body(*p, Pass{panel, 0, 1, token, std::min(p->tile, p->n_tokens - token), part, n_parts});
      }
    }
  }

  // See Reads::warm. The whole Linear must be one product of one tile.
  bool warm(int n_threads, int thread, int piece) const {
    constexpr int kPieceBytes = 512, kPieces = 16;
    if (whole_.input_scales && thread == 0 && piece == 0) {
      prefetch<Cache::kL2>(whole_.input_scales, whole_.n_inputs * sizeof(float));
    }
    const Pass pass = streamed_pass(whole_, n_threads, thread, 0);
    for (int stream = 0; stream < pass.n_panels; ++stream) {
      prefetch<Cache::kL2>(whole_.data_of(pass.panel(stream)) + piece * kPieceBytes, kPieceBytes);
    }
    return piece + 1 < kPieces;
  }

  int64_t n_tiles = 0;

 private:
  static constexpr int64_t kBandBytes = 256 << 10, kTaskBytes = 32 << 10;

  // Returns the product that has a tile or a task. `start` is the member that holds a product's
  // first tile or task.
  const Product& containing(int64_t Product::* start, int64_t index) const {
    const auto starts_later = [&](int64_t i, const Product& p) { return i < p.*start; };
    return std::upper_bound(all_.begin(), all_.end(), index, starts_later)[-1];
  }

  void add(Product p) {
    p.tile = tile_size(p.n_tokens, most_tokens_);
    p.n_bands = ceil_div(p.n_tiles(), band_tokens_ / p.tile);
    p.first_tile = n_tiles;
    n_tiles += p.n_tiles();
    all_.push_back(p);
  }

  // A band's task takes several small panels, but only if that leaves two tasks for each thread.
  int panels_per_task(int n_threads) const {
    return std::clamp(whole_.n_panels() / (2 * n_threads), 1, most_per_task_);
  }

  int64_t tasks_of(const Product& p, int n_threads) const {
    if (p.n_tokens == p.tile) return int64_t{n_threads} * tasks_per_thread(p, n_threads);
    return p.n_bands * ceil_div(p.n_panels(), panels_per_task(n_threads));
  }

  Product whole_;
  int most_tokens_;
  int64_t band_tokens_;
  int most_per_task_;  // the most panels in one of a band's tasks
  std::vector<Product> all_;
  std::vector<int> tokens_;
};

// Adds the stages of a Linear. The first calls pack(product, x, first_token, n_tokens) for each
// tile, unless `packs` is false. The second calls multiply(product, x, pass) for each pass. `x` is
// the tile's scratch memory, which has `token_bytes` for each token.
template <class Pack, class Multiply>
void add_products(Program& program, const Linear& l, int most_tokens, int64_t token_bytes,
                  bool packs, Pack pack, Multiply multiply) {
  if (!l.n_panels()) return;
  const auto all = std::make_shared<Products>(l, most_tokens, token_bytes);
  const Program* team = &program;
  program.scratch.reserve(l.n_tokens * token_bytes);
  const auto tile_at = [=](const Product& p, int token) {
    return team->scratch.as<char>() + (p.n_before + token) * token_bytes;
  };
  if (l.experts) program.add(1, [=](int64_t) { all->sort_by_expert(team->n_threads()); });
  const auto pack_tile = [=](int64_t index) {
    const Product& p = all->with_tile(index);
    const int token = (index - p.first_tile) * p.tile;
    pack(p, tile_at(p, token), token, std::min(p.tile, p.n_tokens - token));
  };
  if (packs && l.experts) program.add_counted([=] { return all->n_tiles; }, pack_tile);
  if (packs && !l.experts) program.add(all->n_tiles, pack_tile);

  Reads reads{l.experts ? "experts" : "linear", 0, {}};
  if (!l.experts) {
    const Product whole{l};
    const int n_first = whole.first_of_rest();
    reads.bytes = n_first * whole.bytes_of(0) + (l.n_panels() - n_first) * whole.bytes_of(n_first);
  }
  if (!l.experts && l.n_tokens <= most_tokens) {
    reads.warm = [=](int thread, int piece) { return all->warm(team->n_threads(), thread, piece); };
  }
  program.add_counted([=] { return all->n_tasks(team->n_threads()); },
                      [=](int64_t task) {
                        all->for_passes(task, team->n_threads(), [&](const Product& p, Pass pass) {
                          multiply(p, tile_at(p, pass.first_token), pass);
                        });
                      },
                      reads);
}

}  // namespace
}  // namespace kvext::cpu
