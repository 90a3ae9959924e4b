// Where a recurrent layer finds and leaves its state, on both devices.
//
// A snapshot is the state of all layers after one token: a run of cells of 16 floats, laid over
// as many pages as it needs. A row reads one snapshot, runs its tokens, and may write a new one
// after any of them. None is changed in place, so rows can share them.
#pragma once

#include "paged.h"

namespace kvext {

constexpr int kCell = 16, kTaps = 4, kMostKeyDim = 128;

struct Recurrence {
  struct Run {
    int32_t first, count;  // of the step's tokens
    int32_t source;        // the snapshot that it starts from, or negative for zeros
  };

  float* pages;
  const int32_t* table;    // [n_snapshots, table_width]
  const Run* runs;         // [n_runs]
  const int32_t* targets;  // [n_tokens]: the snapshot to write after each, or negative
  int n_pages, page_cells, n_snapshots, table_width, n_runs, n_tokens;
  int first_cell;  // this layer's

  // One that reaches outside the step has no tokens.
  KVEXT_BOTH Run run(int index) const {
    const Run r = runs[index];
    return r.first >= 0 && r.count >= 0 && r.count <= n_tokens - r.first ? r : Run{0, 0, -1};
  }

  // Null for a snapshot or a page that does not exist.
  KVEXT_BOTH float* cell(int snapshot, int index) const {
    if (snapshot < 0 || snapshot >= n_snapshots) return nullptr;
    index += first_cell;
    const int page = table[int64_t{snapshot} * table_width + index / page_cells];
    if (page < 0 || page >= n_pages) return nullptr;
    return pages + (int64_t{page} * page_cells + index % page_cells) * kCell;
  }
};

}  // namespace kvext
