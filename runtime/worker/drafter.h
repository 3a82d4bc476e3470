// Speculative decoding: the device work that --num-speculative-tokens adds to a step.
//
// The model samples from each row as it would without drafting, and the draft in the next row is accepted only if it
// equals that sample. So the draft head decides how many tokens a step yields, but never which.
#pragma once

#include "kernels/draft_args.h"
#include "runtime/worker/forward_pass.h"

namespace moiety {

class Drafter {
 public:
  Drafter(const ForwardPass& pass, const DraftHead& head) : pass_(pass), head_(head) {}

  void Plan(const EngineLimits& limits, Arena& arena);

  // Before the model runs: fills in the verifying sequences' rows with their last tokens and drafts.
  void LayOut(const InputLayout& layout) const;
  // Copies what the head will read of the model's final residual out of the scratch memory.
  void KeepCarry(const Residual& residual) const;
  // Samples from each sequence's rows until a token differs from its draft. `logits` has the layout's sample rows.
  void Verify(const InputLayout& layout, View logits) const;
  // Runs the head over the rows of the model's `step`, and leaves each sampling sequence with new drafts.
  void Propose(Step step, const PassShape& shape) const;

 private:
  DraftArgs ArgsFor(const InputLayout& layout, DraftPhase phase, int round) const;

  const ForwardPass& pass_;
  const DraftHead& head_;
  int drafts_ = 0;
  View state_;  // This and `seeds_` last from step to step; DraftArgs describes them.
  View seeds_;
  View carry_;   // The model's final residual for each row, which the draft head reads.
  View routes_;  // The head's MoE layer needs a place for its routes, but nothing reads them.

  // These have a row for each sampling sequence. The `deeper` ones feed the head's passes for the second and later
  // drafts.
  View last_rows_;
  View draft_samples_;
  View draft_logprobs_;
  View seen_;
  View hidden_;
  View deeper_carry_;
  View deeper_tokens_;
  View deeper_positions_;
  View deeper_sequences_;
};

}  // namespace moiety
