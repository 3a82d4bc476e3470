// What the two stages of Backend::Select share: index_scores.cu scores the cache entries, and select.cu takes the best.
#pragma once

#include "kernels/cuda/common/attention/stages.cuh"

namespace moiety::cuda::MOIETY_TIER {

// A step's scores may not fit in scratch memory at once, so its rows are taken in rounds. This is one round: `count`
// rows from `first_row`.
struct SelectRound {
  AttentionRows rows;
  SelectArgs args;
  int first_row;
  int count;
  float* scores;   // [count, stride]. Not written for a row that sees at most top-k entries, and so keeps them all.
  int64_t stride;  // A multiple of kChunk.

  // The sequence index of the round's row `index`, and how many entries that row sees. A kernel may call these before
  // WaitForInputs().
  __device__ int Sequence(int index) const { return ReadIndex(rows.sequences + first_row + index); }
  __device__ int Visible(int index) const {
    const int position = ReadIndex(rows.positions + first_row + index);
    return Sequence(index) < 0 ? 0 : args.keys.Visible(position);
  }
  __device__ int top_k() const { return static_cast<int>(args.selection.cols); }
};

// Fills round.scores. A score depends, bit for bit, only on its own query, weights and key.
void ScoreEntries(Context& context, const SelectRound& round);

}  // namespace moiety::cuda::MOIETY_TIER
