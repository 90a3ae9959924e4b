#include "cpu/indices.h"

#include <string>

#include "bind/tensor.h"
#include "cpu/slot_set.h"

namespace kvext::cpu {
namespace {

using std::to_string;

std::string entry(const char* name, int index, int value) {
  return std::string(name) + "[" + to_string(index) + "] is " + to_string(value);
}

void check_in_pool(const Pool& pool, const char* name, const int32_t* slots, int count) {
  for (int i = 0; i < count; ++i) {
    if (slots[i] >= pool.n_slots()) {
      bind::refuse(entry(name, i, slots[i]) + ", but the pool has " + to_string(pool.n_slots()) +
                   " slots");
    }
  }
}

void check_distinct(const char* name, const std::vector<int32_t>& slots) {
  SlotSet seen(slots.size());
  for (const int32_t slot : slots) {
    if (slot < 0) continue;
    if (seen.has(slot)) {
      bind::refuse(std::string(name) + " holds " + to_string(slot) +
                   " twice, but a slot can be written only once");
    }
    seen.add(slot);
  }
}

}  // namespace

void check_indices(const Append& a) {
  check_in_pool(a.pool, "slots", a.slots, a.n_tokens);
  check_distinct("slots", {a.slots, a.slots + a.n_tokens});
}

void check_indices(const Compact& c) {
  check_in_pool(c.pool, "src_slots", c.src_slots, c.n_moves);
  check_in_pool(c.pool, "dst_slots", c.dst_slots, c.n_moves);
  std::vector<int32_t> written;
  for (int i = 0; i < c.n_moves; ++i) {
    if (c.is_move(i)) written.push_back(c.dst_slots[i]);
  }
  check_distinct("dst_slots", written);
}

void check_indices(const Attention& a) {
  for (int token = 0; token < a.n_tokens; ++token) {
    const KeySpan span = a.span(token);
    if (a.seen && a.seen_starts[token] < 0) {
      bind::refuse(entry("seen_starts", token, a.seen_starts[token]) + ", but must be at least 0");
    }
    if (!span.pages) {
      bind::refuse(entry("kv_lens", token, a.kv_lens[token]) + ", but must be from 0 to the " +
                   to_string(a.capacity()) + " tokens that a row of page_table holds");
    }
    if (span.begin == span.end) continue;
    for (int i = span.begin / a.pool.page_size; i <= (span.end - 1) / a.pool.page_size; ++i) {
      if (a.pool.has_page(span.pages[i])) continue;
      const int row = a.rows ? a.rows[token] : token;
      bind::refuse("page_table[" + to_string(row) + ", " + to_string(i) + "] is " +
                   to_string(span.pages[i]) + ", but the pool has " + to_string(a.pool.n_pages) +
                   " pages");
    }
  }
}

}  // namespace kvext::cpu
