// The device work that --num-speculative-tokens adds to a step.
//
// Every verified row is sampled from the model with the noise of its position, and a draft counts only if it equals
// the sample before it. So the head decides how many tokens a step yields, and never which.
#pragma once

#include "kernels/draft_args.h"
#include "runtime/worker/forward_pass.h"

namespace moiety {

class Drafter {
 public:
  Drafter(const ForwardPass& pass, const DraftHead& head) : pass_(pass), head_(head) {}

  void Plan(const EngineLimits& limits, Arena& arena);

  // Before the model runs.
  void LayOut(const InputLayout& layout) const;
  // Copies what the head will read of the model's final residual out of the scratch memory.
  void KeepCarry(const Residual& residual) const;
  // `logits` are those of the layout's sampling rows.
  void Verify(const InputLayout& layout, View logits) const;
  // Runs the head over the rows of the model's `step`, and leaves each sampling sequence with new drafts.
  void Propose(Step step, const PassShape& shape) const;

 private:
  DraftArgs ArgsFor(const InputLayout& layout, DraftPhase phase, int round) const;

  const ForwardPass& pass_;
  const DraftHead& head_;
  int drafts_ = 0;
  View state_;
  View seeds_;
  View carry_;
  View routes_;  // The head's go nowhere.

  // A row for each sampling sequence.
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
