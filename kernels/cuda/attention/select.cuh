// The two stages of the indexer's selection, for as many rows as their scores have room for.
#pragma once

#include "kernels/cuda/attention/stages.cuh"

namespace moiety::cuda {

struct SelectRound {
  AttentionRows rows;
  SelectArgs args;
  int first_row;
  int count;
  float* scores;   // [count, stride]. A row that keeps all the entries that it sees has none.
  int64_t stride;  // Whole chunks.

  // Of the round's row `index`. A kernel may call these before its wait.
  __device__ int Sequence(int index) const { return ReadIndex(rows.sequences + first_row + index); }
  __device__ int Visible(int index) const {
    const int position = ReadIndex(rows.positions + first_row + index);
    return Sequence(index) < 0 ? 0 : args.keys.Visible(position);
  }
  __device__ int top_k() const { return static_cast<int>(args.selection.cols); }
};

// A score's bits depend only on its query, weights and key.
void ScoreEntries(Context& context, const SelectRound& round);

}  // namespace moiety::cuda
