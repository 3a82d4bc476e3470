// The two stages of the indexer's selection, for as many rows as their scores have room for.
#pragma once

#include "kernels/cuda/attention/stages.cuh"

namespace moiety::cuda {

struct SelectRound {
  Rows rows;
  SelectArgs args;
  int first_row;
  int count;
  float* scores;   // [count, stride]. A row that keeps all the entries that it sees has none.
  int64_t stride;  // Whole chunks.

  // Of the round's row `index`.
  __device__ int Visible(int index) const {
    return rows.sequences[first_row + index] < 0 ? 0 : args.keys.Visible(rows.positions[first_row + index]);
  }
  __device__ int top_k() const { return static_cast<int>(args.selection.cols); }
};

// A score's bits depend only on its query, weights and key.
void ScoreEntries(Context& context, const SelectRound& round);

}  // namespace moiety::cuda
