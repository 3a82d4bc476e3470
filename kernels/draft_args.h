// The bookkeeping of drafting. It lives on the device, so that no step waits to learn how many drafts were accepted.
#pragma once

#include <cstdint>

#include "kernels/noise.h"
#include "kernels/sampling_args.h"

namespace moiety {

// A sequence that samples in this step.
struct DraftSequence {
  int32_t slot = -1;  // -1 marks padding.
  int32_t row = 0;    // The first of the rows that may be sampled.
  int32_t rows = 1;   // More than one if they are the last sampled token and its drafts.
  int32_t limit = 0;  // A row at this position or later is padding.
};

// Where the rows of a forward pass are described.
struct DraftRows {
  int32_t* tokens = nullptr;
  int32_t* positions = nullptr;
  int32_t* sequences = nullptr;
};

enum class DraftPhase : int32_t {
  kLayOut,   // Before the model runs: fills in the rows that verify.
  kAccept,   // After the model has sampled row `round` of each sequence: goes on only if that token was the draft.
  kPropose,  // After the head has sampled draft `round`: keeps it, and describes the head's next pass.
};

// All pointers are device memory, with an entry for each sequence unless they say otherwise.
struct DraftArgs {
  DraftPhase phase = DraftPhase::kLayOut;
  int32_t round = 0;
  int32_t count = 0;
  int32_t drafts = 0;
  const DraftSequence* sequences = nullptr;
  // [slots, drafts + 2], kept between steps: the last sampled token's position, that token, and its drafts.
  int32_t* state = nullptr;

  DraftRows step;                  // [rows]. Rejected rows become padding.
  int32_t* next_tokens = nullptr;  // [rows]: the head's input. Sampled rows are filled in.
  SampleRow* samples = nullptr;    // The model's next round.
  const int32_t* sampled = nullptr;
  int32_t* counts = nullptr;     // Out: how many rounds were sampled.
  int32_t* last_rows = nullptr;  // Out: the last row that was, or -1.

  // The head samples into `deeper.tokens`. Each sequence counts as slot i there, and has a copy of its seen tokens.
  SampleRow* draft_samples = nullptr;
  DraftRows deeper;
};

namespace draft {

MOIETY_HOST_DEVICE inline void SetRow(const DraftRows& rows, int row, const DraftSequence& sequence, int32_t token,
                                      int32_t position) {
  const bool live = sequence.slot >= 0 && position < sequence.limit;
  rows.tokens[row] = live ? token : 0;
  rows.positions[row] = live ? position : 0;
  rows.sequences[row] = live ? sequence.slot : -1;
}

MOIETY_HOST_DEVICE inline void LayOut(const DraftArgs& args, int i, const int32_t* state) {
  const DraftSequence sequence = args.sequences[i];
  args.counts[i] = 0;
  args.last_rows[i] = -1;
  args.draft_samples[i].sequence = -1;
  SetRow(args.deeper, i, {}, 0, 0);
  if (sequence.slot < 0 || sequence.rows == 1) return;
  for (int j = 0; j < sequence.rows; ++j) SetRow(args.step, sequence.row + j, sequence, state[1 + j], state[0] + j);
  args.samples[i].sequence = args.step.sequences[sequence.row];
  args.samples[i].position = state[0] + 1;
}

MOIETY_HOST_DEVICE inline void Accept(const DraftArgs& args, int i, int32_t* state) {
  const DraftSequence sequence = args.sequences[i];
  SampleRow& sample = args.samples[i];
  if (sample.sequence < 0) return;
  const int row = sequence.row + args.round;
  const int32_t token = args.sampled[i];
  args.next_tokens[row] = token == kNoToken ? 0 : token;
  if (args.round + 1 < sequence.rows && args.step.sequences[row + 1] >= 0 && args.step.tokens[row + 1] == token) {
    ++sample.position;
    return;
  }
  for (int later = row + 1; later < sequence.row + sequence.rows; ++later) SetRow(args.step, later, {}, 0, 0);
  state[0] = sample.position;
  state[1] = args.next_tokens[row];
  args.counts[i] = args.round + 1;
  args.last_rows[i] = row;
  args.draft_samples[i] = {sample.params, i, sample.position + 1};
  args.deeper.sequences[i] = sequence.slot;
  sample.sequence = -1;
}

MOIETY_HOST_DEVICE inline void Propose(const DraftArgs& args, int i, int32_t* state) {
  if (args.counts[i] == 0) return;
  const int32_t token = args.deeper.tokens[i] == kNoToken ? 0 : args.deeper.tokens[i];
  state[2 + args.round] = token;
  SetRow(args.deeper, i, args.sequences[i], token, state[0] + args.round);
  ++args.draft_samples[i].position;
}

}  // namespace draft

// One sequence's part of Backend::Draft. It touches nothing of another's.
MOIETY_HOST_DEVICE inline void DraftOne(const DraftArgs& args, int i) {
  const int slot = args.sequences[i].slot;
  int32_t* state = args.state + (slot < 0 ? 0 : slot) * (args.drafts + 2);
  if (args.phase == DraftPhase::kLayOut) draft::LayOut(args, i, state);
  if (args.phase == DraftPhase::kAccept) draft::Accept(args, i, state);
  if (args.phase == DraftPhase::kPropose) draft::Propose(args, i, state);
}

}  // namespace moiety
