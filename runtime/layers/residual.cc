#include "runtime/layers/residual.h"

#include <utility>

namespace moiety {

ResidualShape::ResidualShape(const ModelConfig& config) : hidden_(config.hidden) {}

Residual ResidualShape::Start(const Step& step, Scratch& scratch) const {
  const int64_t rows = step.tokens.rows;
  const Residual residual = {.state = scratch.Take(rows, hidden_, DType::kF32),
                             .normed = scratch.Take(rows, hidden_),
                             .update = scratch.Take(rows, hidden_)};
  step.backend->device().Zero(residual.state);
  return residual;
}

int64_t ResidualShape::ScratchBytes(ScratchNeed rest, int64_t rows, DType activation_dtype) const {
  constexpr int kMostViews = 24;
  const int64_t activations = rest.activations + 2 * hidden_;
  const int64_t words = rest.words + hidden_;
  return rows * (activations * SizeOf(activation_dtype) + words * 4) + kMostViews * Arena::kAlignment;
}

Junction::Junction(Builder& builder, const std::string& norm)
    : eps_(builder.config().eps),
      update_scale_(builder.config().residual_scale),
      norm_(&builder.DeclareNorm(norm, builder.config().hidden)) {}

void Junction::Forward(const Step& step, Residual& residual) const {
  const bool started = std::exchange(residual.started, true);
  step.backend->Norm({.x = residual.update,
                      .residual = residual.state,
                      .x_scale = started ? update_scale_ : 1,
                      .weight = norm_->weight.values,
                      .eps = eps_,
                      .out = residual.normed});
}

}  // namespace moiety
