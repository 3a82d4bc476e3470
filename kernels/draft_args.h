// Arguments and implementation of Backend::Draft, the bookkeeping of speculative decoding (see docs/drafting.md).
//
// A decoding sequence has 1 + `drafts` rows in a step: its last sampled token, then the tokens that the draft head
// guessed would follow. The model runs on all of them. They are then sampled one round at a time, until a sample
// differs from the next draft. Last, the draft head proposes new drafts, one in each round.
//
// All of this state lives on the device, so that the host never waits to learn how many drafts were accepted. Both back
// ends run the functions below.
#pragma once

#include <cstdint>

#include "kernels/noise.h"
#include "kernels/sampling_args.h"

namespace moiety {

// A sequence that samples in this step.
struct DraftSequence {
  int32_t slot = -1;  // The sequence index. -1 marks padding.
  int32_t row = 0;    // Its first row in the step that may be sampled.
  int32_t rows = 1;   // 1 at the end of a prefill; otherwise the last sampled token and its drafts.
  int32_t limit = 0;  // A row at this position or later is padding.
};

// The device arrays that describe the rows of a forward pass: each row's token, position and sequence index.
struct DraftRows {
  int32_t* tokens = nullptr;
  int32_t* positions = nullptr;
  int32_t* sequences = nullptr;
};

enum class DraftPhase : int32_t {
  kLayOut,   // Before the model runs: fills in each sequence's rows from its last token and drafts.
  kAccept,   // After row `round` was sampled: a sequence goes on only if that token was its next draft.
  kPropose,  // After the draft head sampled draft `round`: stores it, and fills in the head's next row.
};

// All pointers are device memory, with an entry for each sequence unless they say otherwise.
struct DraftArgs {
  DraftPhase phase = DraftPhase::kLayOut;
  int32_t round = 0;
  int32_t count = 0;  // The number of entries in `sequences`.
  int32_t drafts = 0;
  const DraftSequence* sequences = nullptr;
  // [sequence indices, drafts + 2], kept between steps: the last sampled token's position, that token, and its drafts.
  int32_t* state = nullptr;
  uint64_t* seeds = nullptr;  // Indexed and kept like `state`: the seed that has taken in the last sampled token.

  DraftRows step;                    // The model's rows. Those of rejected drafts become padding.
  int32_t* next_tokens = nullptr;    // [rows]: the draft head's input, the token sampled at each row.
  SampleRow* samples = nullptr;      // What Backend::Sample is to draw in the next round.
  const int32_t* sampled = nullptr;  // The tokens that it drew in this round.
  int32_t* counts = nullptr;         // Out: how many tokens the sequence has gained.
  int32_t* last_rows = nullptr;      // Out: the sequence's last sampled row, or -1.

  // What Backend::Sample is to draw from the draft head, into `deeper.tokens`. These use i, the entry's place in
  // `sequences`, as the sequence index, since drafts update a copy of the repetition penalty's seen tokens.
  SampleRow* draft_samples = nullptr;
  DraftRows deeper;  // The rows of the draft head's later passes: one for each sequence.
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
  args.samples[i].params.seed = args.seeds[sequence.slot];
}

MOIETY_HOST_DEVICE inline void Accept(const DraftArgs& args, int i, int32_t* state) {
  const DraftSequence sequence = args.sequences[i];
  SampleRow& sample = args.samples[i];
  if (sample.sequence < 0) return;
  const int row = sequence.row + args.round;
  const int32_t token = args.sampled[i];
  args.next_tokens[row] = token == kNoToken ? 0 : token;
  sample.params.seed = SeedAfter(sample.params.seed, sample.position, token);
  if (args.round + 1 < sequence.rows && args.step.sequences[row + 1] >= 0 && args.step.tokens[row + 1] == token) {
    ++sample.position;
    return;
  }
  for (int later = row + 1; later < sequence.row + sequence.rows; ++later) SetRow(args.step, later, {}, 0, 0);
  state[0] = sample.position;
  state[1] = args.next_tokens[row];
  args.seeds[sequence.slot] = sample.params.seed;
  args.counts[i] = args.round + 1;
  args.last_rows[i] = row;
  args.draft_samples[i] = {sample.params, i, sample.position + 1, 0, sequence.slot};
  args.deeper.sequences[i] = sequence.slot;
  sample.sequence = -1;
}

MOIETY_HOST_DEVICE inline void Propose(const DraftArgs& args, int i, int32_t* state) {
  if (args.counts[i] == 0) return;
  const int32_t token = args.deeper.tokens[i] == kNoToken ? 0 : args.deeper.tokens[i];
  state[2 + args.round] = token;
  SetRow(args.deeper, i, args.sequences[i], token, state[0] + args.round);
  SampleRow& sample = args.draft_samples[i];
  sample.params.seed = SeedAfter(sample.params.seed, sample.position, token);
  ++sample.position;
}

}  // namespace draft

// Backend::Draft for entry i of `sequences`. Entries share no data, so they can run in parallel.
MOIETY_HOST_DEVICE inline void DraftOne(const DraftArgs& args, int i) {
  const int slot = args.sequences[i].slot;
  int32_t* state = args.state + (slot < 0 ? 0 : slot) * (args.drafts + 2);
  if (args.phase == DraftPhase::kLayOut) draft::LayOut(args, i, state);
  if (args.phase == DraftPhase::kAccept) draft::Accept(args, i, state);
  if (args.phase == DraftPhase::kPropose) draft::Propose(args, i, state);
}

}  // namespace moiety
