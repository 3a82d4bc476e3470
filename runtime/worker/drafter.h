// Where a step's drafts come from (see docs/drafting.md). A drafter only puts tokens into rows. ForwardPass verifies
// them, in the same way for every drafter, so a drafter decides how many tokens a step yields, but never which.
#pragma once

#include "runtime/worker/forward_pass.h"

namespace moiety {

class Drafter {
 public:
  virtual ~Drafter() = default;

  // Reserves the drafter's device memory.
  virtual void Plan(const EngineLimits& /*limits*/, Arena& /*arena*/) {}
  // Before the model runs: fills in the rows whose tokens the scheduler did not know.
  virtual void LayOut(const InputLayout& layout) const = 0;
  // After the model has run, while its final residual is still in the scratch memory.
  virtual void KeepCarry(const Residual& /*residual*/) const {}
  // After verification: makes the drafts for the next step.
  virtual void Propose(const Step& /*step*/, const PassShape& /*shape*/) const {}
};

// The drafts, if there are any, come in the step plan, from the scheduler's SuffixDrafter.
class PlannedDrafter final : public Drafter {
 public:
  explicit PlannedDrafter(const ForwardPass& pass) : pass_(pass) {}

  void LayOut(const InputLayout& layout) const override {
    pass_.backend().ResolveTokens(pass_.inputs(layout.tokens), pass_.inputs(layout.sequences).as<int32_t>(),
                                  pass_.last_tokens().as<int32_t>());
  }

 private:
  const ForwardPass& pass_;
};

}  // namespace moiety
