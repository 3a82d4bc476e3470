#include "runtime/layers/mlp.h"

namespace moiety {

Mlp::Mlp(Builder& builder, const std::string& module, int64_t width, bool bias) {
  const int hidden = builder.config().hidden;
  const Range mine = builder.Share(width, 1, "the intermediate size of " + module);
  gate_up_ = Linear(
      builder, LoraCut::kOutputs, LoraStages::kAll,
      {RowsPart(module + ".gate_proj", width, hidden, mine), RowsPart(module + ".up_proj", width, hidden, mine)}, bias);
  down_ =
      Linear(builder, LoraCut::kInputs, LoraStages::kAll, {ColsPart(module + ".down_proj", hidden, width, mine)}, bias);
  builder.NeedScratch(scratch_per_row());
}

void Mlp::ForwardPartial(const Step& step, Scratch scratch, View x, View out) const {
  const View gate_up = gate_up_.Forward(step, scratch, x);
  const View inner = scratch.Take(x.rows, gate_up.cols / 2);
  step.backend->SiluMul(gate_up, {}, inner);
  down_.Forward(step, inner, out);
}

void Mlp::Forward(const Step& step, Scratch scratch, View x, View out) const {
  ForwardPartial(step, scratch, x, out);
  step.group->Sum(out);
}

}  // namespace moiety
