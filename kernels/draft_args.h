// Arguments and implementation of Backend::Draft, the bookkeeping of speculative decoding (see docs/drafting.md).
//
// A sequence with drafts has several rows in a step: its last sampled token, then the tokens that may follow. The model
// runs on all of them. They are then sampled one round at a time, until a sample differs from the next draft. That is
// the phase kAccept, which serves every kind of draft.
//
// The other phases are a draft head's. It keeps its state on the device, so that the host never waits to learn how many
// drafts were accepted. Both back ends run the functions below.
#pragma once

#include <cstdint>

#include "kernels/noise.h"
#include "kernels/sampling_args.h"

namespace moiety {

// A sequence that samples in this step.
struct DraftSequence {
  int32_t index = -1;  // Its sequence index. -1 marks padding.
  int32_t row = 0;     // Its first row in the step that may be sampled.
  int32_t rows = 1;    // That row, and one for each draft.
  int32_t limit = 0;   // A row at this position or later is padding.
  int32_t sample = 0;  // The place of `row` among the step's "sample rows": those that may be sampled.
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
  kAdvance,  // After the last round: moves each sequence on by its new tokens, which the draft head is to read.
  kPropose,  // After the draft head sampled draft `round`: stores it, and fills in the head's next row.
};

// All pointers are device memory, with an entry for each sequence unless they say otherwise.
struct DraftArgs {
  DraftPhase phase = DraftPhase::kLayOut;
  int32_t round = 0;
  int32_t count = 0;  // The number of entries in `sequences`.
  const DraftSequence* sequences = nullptr;
  DraftRows step;  // The model's rows.
  // These three have an entry for each sample row.
  SampleRow* samples = nullptr;      // What Backend::Sample is to draw in the next round; the rest are padding.
  const int32_t* sampled = nullptr;  // The tokens that it has drawn.
  int32_t* counts = nullptr;         // Out, at a sequence's first sample row: how many tokens it has gained.

  // The rest are for a draft head.
  int32_t drafts = 0;
  // [sequence indices, drafts + 2], kept between steps: the last sampled token's position, that token, and its drafts.
  int32_t* state = nullptr;
  uint64_t* seeds = nullptr;       // Indexed and kept like `state`: the seed for the token after the last sampled one.
  int32_t* next_tokens = nullptr;  // [rows]: the draft head's input, the token sampled at each row.
  int32_t* last_rows = nullptr;    // Out: the sequence's last sampled row, or -1.
  // What Backend::Sample is to draw from the draft head, into `deeper.tokens`. These use i, the entry's place in
  // `sequences`, as the sequence index, since drafts update a copy of the repetition penalty's seen tokens.
  SampleRow* draft_samples = nullptr;
  DraftRows deeper;  // The rows of the draft head's later passes: one for each sequence.
};

namespace draft {

MOIETY_HOST_DEVICE inline void SetRow(const DraftRows& rows, int row, const DraftSequence& sequence, int32_t token,
                                      int32_t position) {
  const bool live = sequence.index >= 0 && position < sequence.limit;
  rows.tokens[row] = live ? token : 0;
  rows.positions[row] = live ? position : 0;
  rows.sequences[row] = live ? sequence.index : -1;
}

// Moves `sample` on to the token after `token`.
MOIETY_HOST_DEVICE inline void MovePast(SampleRow& sample, int32_t token) {
  sample.params.seed = SeedAfter(sample.params.seed, sample.position, token);
  ++sample.position;
}

MOIETY_HOST_DEVICE inline void Accept(const DraftArgs& args, const DraftSequence& sequence) {
  if (sequence.index < 0 || args.round >= sequence.rows) return;
  SampleRow* sample = args.samples + sequence.sample + args.round;
  if (sample->sequence < 0) return;
  args.counts[sequence.sample] = args.round + 1;
  const int32_t token = args.sampled[sequence.sample + args.round];
  const int next = sequence.row + args.round + 1;
  if (args.round + 1 < sequence.rows && args.step.sequences[next] >= 0 && args.step.tokens[next] == token) {
    sample[1] = *sample;
    MovePast(sample[1], token);
  }
  sample->sequence = -1;
}

MOIETY_HOST_DEVICE inline void LayOut(const DraftArgs& args, int i, const int32_t* state) {
  const DraftSequence sequence = args.sequences[i];
  args.last_rows[i] = -1;
  args.draft_samples[i].sequence = -1;
  SetRow(args.deeper, i, {}, 0, 0);
  if (sequence.index < 0) return;
  args.counts[sequence.sample] = 0;
  if (sequence.rows == 1) return;
  for (int j = 0; j < sequence.rows; ++j) SetRow(args.step, sequence.row + j, sequence, state[1 + j], state[0] + j);
  SampleRow& sample = args.samples[sequence.sample];
  sample.sequence = args.step.sequences[sequence.row];
  sample.position = state[0] + 1;
  sample.params.seed = args.seeds[sequence.index];
}

// The rows of rejected drafts become padding.
MOIETY_HOST_DEVICE inline void Advance(const DraftArgs& args, int i, int32_t* state) {
  const DraftSequence sequence = args.sequences[i];
  const int count = sequence.index < 0 ? 0 : args.counts[sequence.sample];
  if (count == 0) return;
  const int32_t* tokens = args.sampled + sequence.sample;
  for (int j = 0; j < count; ++j) args.next_tokens[sequence.row + j] = tokens[j] == kNoToken ? 0 : tokens[j];
  for (int j = count; j < sequence.rows; ++j) SetRow(args.step, sequence.row + j, {}, 0, 0);
  SampleRow last = args.samples[sequence.sample + count - 1];
  args.last_rows[i] = sequence.row + count - 1;
  state[0] = last.position;
  state[1] = args.next_tokens[args.last_rows[i]];
  MovePast(last, tokens[count - 1]);
  args.seeds[sequence.index] = last.params.seed;
  args.draft_samples[i] = {last.params, i, last.position, 0, sequence.index};
  args.deeper.sequences[i] = sequence.index;
}

MOIETY_HOST_DEVICE inline void Propose(const DraftArgs& args, int i, int32_t* state) {
  if (args.last_rows[i] < 0) return;
  const int32_t token = args.deeper.tokens[i] == kNoToken ? 0 : args.deeper.tokens[i];
  state[2 + args.round] = token;
  SetRow(args.deeper, i, args.sequences[i], token, state[0] + args.round);
  MovePast(args.draft_samples[i], token);
}

}  // namespace draft

// Backend::Draft for entry i of `sequences`. Entries share no data, so they can run in parallel.
MOIETY_HOST_DEVICE inline void DraftOne(const DraftArgs& args, int i) {
  if (args.phase == DraftPhase::kAccept) return draft::Accept(args, args.sequences[i]);
  const int index = args.sequences[i].index;
  int32_t* state = args.state + (index < 0 ? 0 : index) * (args.drafts + 2);
  if (args.phase == DraftPhase::kLayOut) draft::LayOut(args, i, state);
  if (args.phase == DraftPhase::kAdvance) draft::Advance(args, i, state);
  if (args.phase == DraftPhase::kPropose) draft::Propose(args, i, state);
}

}  // namespace moiety
