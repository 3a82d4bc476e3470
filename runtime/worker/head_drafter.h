// Drafts from the model's multi-token prediction head. They never leave the device.
#pragma once

#include "runtime/worker/drafter.h"

namespace moiety {

class HeadDrafter final : public Drafter {
 public:
  HeadDrafter(const ForwardPass& pass, const DraftHead& head) : pass_(pass), head_(head) {}

  void Plan(const EngineLimits& limits, Arena& arena) override;
  // Fills in the verifying sequences' rows with their last tokens and drafts.
  void LayOut(const InputLayout& layout) const override;
  void KeepCarry(const Residual& residual) const override;
  // Runs the head over the accepted rows of the model's `step`, and leaves each sampling sequence with new drafts.
  void Propose(const Step& verified, const PassShape& shape) const override;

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
