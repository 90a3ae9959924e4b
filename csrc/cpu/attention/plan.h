// Cuts a step's attention into tiles. When several rows' page tables agree over a run of keys,
// their queries get one tile for that run, so the run is read once and multiplied as a matrix. Each
// row gets a tile of its own for its other keys.
#pragma once

#include <vector>

#include "cpu/attention/tile.h"

namespace kvext::cpu {
namespace {

// A run's splits depend only on its length, so a result does not change with the thread count. The
// cap on their number keeps the scratch memory from growing with the context.
constexpr int kSplitKeys = 512, kMaxSplits = 32, kLeastTasks = 32;
constexpr int kTileQueries = 192;
constexpr int kManyQueries = 2 * kLanes;  // from this many on, one query for each lane is faster
constexpr int kLeastShared = 64;          // sharing fewer keys saves less than the merge costs

inline bool has_many_queries(const Attention& a, const Tile& tile) {
  return tile.n_tokens > 1 && tile.n_tokens * a.group() >= kManyQueries;
}

class Plan {
 public:
  // Records that a tile covers some of a token's keys. A token's shares form a linked list.
  struct Share {
    int tile, index;  // the tile, and the token's place in it
    int next;         // the token's next share, or -1
  };

  void make(const Attention& a) {
    tiles.clear(), shares.clear(), merged.clear(), members_.clear(), tokens_.clear();
    first_share.assign(a.n_tokens, -1);
    tokens_.reserve(a.n_tokens);  // tiles point into it, so it must not move
    n_tasks = n_states = 0;
    has_large_tiles = false;
    for (int token = 0; token < a.n_tokens;) {
      Tile tile = run_from(a, token);
      token += tile.n_tokens;
      if (tile.pages && has_many_queries(a, tile)) {
        add(a, tile, false);
        continue;
      }
      // With a sliding window, rows of different lengths start at different keys. They can still
      // share the keys from the next multiple of kSplitKeys on.
      const int64_t from = ceil_div(a.span(token - 1).begin, kSplitKeys) * kSplitKeys;
      const int seen_by_all = a.span(tile.first_token).end;
      if (!tile.pages || from + kLeastShared > seen_by_all) {
        add(a, tile, true);
      } else {
        members_.push_back({tile, int(from), seen_by_all, 0});
      }
    }
    add_members(a);
  }

  std::vector<Tile> tiles;
  std::vector<Share> shares;
  std::vector<int> first_share;  // for each token
  std::vector<int> merged;       // the tokens that have shares
  int64_t n_tasks = 0, n_states = 0;
  bool has_large_tiles = false;  // whether any tile has many queries
  int heads_at_once = 1;         // how many neighbouring tasks a thread takes together

 private:
  // A row that may share its keys [from, to) with others.
  struct Member {
    Tile tile;
    int from, to;
    int shared_end;  // after sorting: the key up to which it agrees with the member before it
  };

  // Returns a tile of the longest run of tokens, from `token` on, that are in one row and whose
  // ranges of keys only move forward.
  static Tile run_from(const Attention& a, int token) {
    const KeySpan first = a.span(token);
    Tile tile{first.pages, token, 1, first.begin, first.end};
    for (int begin = first.begin; a.rows && token + tile.n_tokens < a.n_tokens; ++tile.n_tokens) {
      const KeySpan next = a.span(token + tile.n_tokens);
      if ((tile.n_tokens + 1) * a.group() > kTileQueries || next.pages != tile.pages ||
          next.begin < begin || next.begin > tile.end || next.end < tile.end) {
        break;
      }
      begin = next.begin, tile.end = next.end;
    }
    if (tile.begin < tile.end) {
      const int32_t* begin = tile.pages + tile.begin / a.pool.page_size;
      const int32_t* end = tile.pages + ceil_div(tile.end, a.pool.page_size);
      const auto is_bad = [&](int page) { return !a.pool.has_page(page); };
      if (std::count_if(begin, end, is_bad)) tile.pages = nullptr, tile.end = tile.begin;
    }
    return tile;
  }

  void add(const Attention& a, Tile tile, bool is_split) {
    if (is_split) {
      // With few KV heads, a short row gets more splits, so that many threads still have work.
      const int n_keys = tile.end - tile.begin;
      const int finer = tile.tokens ? 0
                                    : std::min<int>(ceil_div(kLeastTasks, a.pool.n_kv_heads),
                                                    n_keys / kBlockKeys);
      tile.n_splits =
          std::clamp<int>(std::max<int>(ceil_div(n_keys, kSplitKeys), finer), 1, kMaxSplits);
      // An even number of splits can be shared equally by two threads.
      if (tile.n_splits > 1) tile.n_splits += tile.n_splits % 2;
      for (int index = 0; index < tile.n_tokens; ++index) {
        int& first = first_share[tile.token(index)];
        if (first < 0) merged.push_back(tile.token(index));
        shares.push_back({int(tiles.size()), index, first});
        first = shares.size() - 1;
      }
    }
    for (int index = 0; a.seen && tile.begin < tile.end && index < tile.n_tokens; ++index) {
      const KeyMask mask = a.mask(tile.token(index));
      tile.clear_begin = std::max(tile.clear_begin, mask.begin);
      tile.clear_end = std::min(tile.clear_end, mask.first);
    }
    tile.first_task = n_tasks, tile.first_state = n_states;
    n_tasks += int64_t{a.pool.n_kv_heads} * std::max(tile.n_splits, 1);
    n_states += int64_t{tile.n_splits} * tile.n_tokens * a.n_heads;
    has_large_tiles |= has_many_queries(a, tile);
    tiles.push_back(tile);
  }

  // Adds the members' tiles. Sorting them by their page tables makes those that share a run of keys
  // neighbours. Shared runs nest like a prefix tree, which the loop at the end walks.
  void add_members(const Attention& a) {
    const int size = a.pool.page_size, n = members_.size();
    const auto begin = [&](const Member& m) { return m.tile.pages + m.from / size; };
    const auto end = [&](const Member& m) { return m.tile.pages + ceil_div(m.to, size); };
    std::sort(members_.begin(), members_.end(), [&](const Member& x, const Member& y) {
      if (x.from != y.from) return x.from < y.from;
      const auto [in_x, in_y] = std::mismatch(begin(x), end(x), begin(y), end(y));
      if (in_x != end(x) && in_y != end(y)) return *in_x < *in_y;
      return x.to != y.to ? x.to < y.to : x.tile.first_token < y.tile.first_token;
    });
    starts_.clear();
    for (int i = 0; i < n; ++i) {
      Member& m = members_[i];
      starts_.push_back(tokens_.size());
      for (int t = 0; t < m.tile.n_tokens; ++t) tokens_.push_back(m.tile.first_token + t);
      if (i == 0 || members_[i - 1].from != m.from) continue;
      const Member& before = members_[i - 1];
      const int64_t n_pages =
          std::mismatch(begin(m), end(m), begin(before), end(before)).first - m.tile.pages;
      m.shared_end = std::min<int64_t>(n_pages * size, std::min(m.to, before.to));
    }
    starts_.push_back(tokens_.size());

    if (n) branches_.push_back({0, n, 0});
    while (!branches_.empty()) {
      auto [first, last, done] = branches_.back();
      branches_.pop_back();
      const Member& leader = members_[first];
      if (last - first == 1) {
        add_rest(a, leader, done);
        continue;
      }
      int common = leader.to;
      for (int i = first + 1; i < last; ++i) common = std::min(common, members_[i].shared_end);
      if (const int from = std::max(done, leader.from); common - from >= kLeastShared) {
        const int n_tokens = starts_[last] - starts_[first];
        const int each =
            ceil_div(n_tokens, ceil_div(n_tokens, std::max(kTileQueries / a.group(), 1)));
        for (int at = starts_[first]; at < starts_[last]; at += each) {
          const int count = std::min(each, starts_[last] - at);
          add(a, {leader.tile.pages, 0, count, from, common, &tokens_[at]}, true);
        }
        done = common;
      }
      for (int i = last - 1; i >= first; --i) {
        if (i == first || members_[i].shared_end == common) {
          branches_.push_back({i, last, done});
          last = i;
        }
      }
    }
  }

  // Adds tiles for a member's keys before and after those that it shares. The shared keys end at
  // `done`, which is 0 if there are none.
  void add_rest(const Attention& a, const Member& member, int done) {
    Tile before = member.tile, after = member.tile;
    before.end = done ? member.from : before.begin, after.begin = std::max(done, after.begin);
    for (const Tile& tile : {before, after}) {
      if (tile.begin < tile.end) add(a, tile, true);
    }
  }

  struct Branch {
    int first, last;  // members
    int done;         // the end of the keys that they already have tiles for
  };

  std::vector<Member> members_;
  std::vector<int> tokens_, starts_;  // the sorted members' tokens, and each member's first
  std::vector<Branch> branches_;
};

}  // namespace
}  // namespace kvext::cpu
