// A set of slots, whose size depends on how many it holds and not on the pool.
#pragma once

#include <vector>

#include "paged.h"

namespace kvext::cpu {

class SlotSet {
 public:
  // It can hold up to `most` slots, none of them negative.
  explicit SlotSet(int most) {
    while (int64_t{1} << n_bits_ < int64_t{2} * most) ++n_bits_;
    table_.assign(size_t{1} << n_bits_, kEmpty);
  }

  bool has(int32_t slot) const { return table_[place_of(slot)] == slot; }
  void add(int32_t slot) { table_[place_of(slot)] = slot; }

 private:
  static constexpr int32_t kEmpty = -1;

  // This is Fibonacci hashing with linear probing.
  size_t place_of(int32_t slot) const {
    size_t at = uint32_t(slot) * 0x9e3779b9u >> (32 - n_bits_);
    while (table_[at] != kEmpty && table_[at] != slot) at = (at + 1) & (table_.size() - 1);
    return at;
  }

  int n_bits_ = 1;
  std::vector<int32_t> table_;
};

}  // namespace kvext::cpu
