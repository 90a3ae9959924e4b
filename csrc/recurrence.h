// Where a recurrent layer reads and writes its state, on both devices.
//
// A snapshot is the state of all recurrent layers after one token. It is a sequence of cells of 16
// floats, spread over as many pages as it needs. A row reads one snapshot, runs its tokens, and may
// write a new snapshot after any of them. No snapshot is changed in place, so rows can share them.
#pragma once

#include "paged.h"

namespace kvext {

constexpr int kCell = 16, kTaps = 4, kMostKeyDim = 128;

struct Recurrence {
  // One row's part of the step.
  struct Run {
    int32_t first, count;  // the row's range of the step's tokens
    int32_t source;        // the snapshot that it starts from, or negative for zeros
  };

  float* pages;
  const int32_t* table;    // [n_snapshots, table_width]: each snapshot's pages
  const Run* runs;         // [n_runs]
  const int32_t* targets;  // [n_tokens]: the snapshot to write after each token, or negative
  int n_pages, page_cells, n_snapshots, table_width, n_runs, n_tokens;
  int first_cell;  // where this layer's state starts in a snapshot

  // Returns that run, or an empty one if it reaches outside the step's tokens.
  KVEXT_BOTH Run run(int index) const {
    const Run r = runs[index];
    return r.first >= 0 && r.count >= 0 && r.count <= n_tokens - r.first ? r : Run{0, 0, -1};
  }

  // Returns one of this layer's cells, or null if the snapshot or its page does not exist.
  KVEXT_BOTH float* cell(int snapshot, int index) const {
    if (snapshot < 0 || snapshot >= n_snapshots) return nullptr;
    index += first_cell;
    const int page = table[int64_t{snapshot} * table_width + index / page_cells];
    if (page < 0 || page >= n_pages) return nullptr;
    return pages + (int64_t{page} * page_cells + index % page_cells) * kCell;
  }
};

}  // namespace kvext
