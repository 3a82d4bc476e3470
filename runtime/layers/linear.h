// A dense product with its bias and adapters.
#pragma once

#include "runtime/layers/builder.h"
#include "runtime/layers/step.h"

namespace moiety {

// Dummy sublayers add little to the hidden state. It then stays as varied as the tokens, and so does the routing.
inline constexpr float kDummyOutputGain = 0.25F;

class Linear {
 public:
  Linear() = default;
  explicit Linear(DeclaredWeight declared) : declared_(std::move(declared)) {}
  Linear(Builder& builder, ShardAxis cut, LoraStages stage, std::vector<MatrixShard> parts, bool bias = false)
      : declared_(builder.DeclareWeight({.target = {.cut = cut, .stage = stage, .parts = std::move(parts)},
                                         .bias = bias,
                                         .dummy_gain = cut == ShardAxis::kInputs ? kDummyOutputGain : 1})) {}

  explicit operator bool() const { return declared_.weight != nullptr; }
  const Weight& weight() const { return declared_.weight->weight; }
  View bias() const { return declared_.bias != nullptr ? declared_.bias->weight.values : View{}; }
  const Storage* pool() const { return declared_.pool; }
  LoraArgs lora(const Step& step, View adapters) const { return LoraFor(*declared_.target, step, adapters); }

  // If the weight is cut by inputs, `out` is a partial sum, and the group's first rank adds the bias.
  void Forward(const Step& step, View x, View out) const {
    const bool biased = declared_.target->cut != ShardAxis::kInputs || step.group->rank() == 0;
    step.backend->Linear(
        {.x = x, .weight = weight(), .bias = biased ? bias() : View{}, .lora = lora(step, step.adapters), .out = out});
  }

  View Forward(const Step& step, Scratch& scratch, View x) const {
    const View out = scratch.Take(x.rows, weight().out());
    Forward(step, x, out);
    return out;
  }

 private:
  DeclaredWeight declared_;
};

}  // namespace moiety
