#include "runtime/layers/residual.h"

#include <cmath>
#include <utility>

namespace moiety {
namespace {

int64_t JoinsPerRow(const StreamsConfig& streams) { return streams.mixed() ? streams.count * (streams.count + 1) : 0; }

}  // namespace

ResidualShape::ResidualShape(const ModelConfig& config)
    : hidden_(config.hidden), state_width_(config.streams.count * hidden_), joins_width_(JoinsPerRow(config.streams)) {}

Residual ResidualShape::Start(const Step& step, Scratch& scratch) const {
  const int64_t rows = step.tokens.rows;
  const Residual residual = {.state = scratch.Take(rows, state_width_, DType::kF32),
                             .normed = scratch.Take(rows, hidden_),
                             .update = scratch.Take(rows, hidden_),
                             .joins = scratch.Take(rows, joins_width_, DType::kF32)};
  step.backend->device().Zero(residual.state);
  return residual;
}

int64_t ResidualShape::ScratchBytes(ScratchNeed rest, int64_t rows, DType activation_dtype) const {
  constexpr int kMostViews = 24;
  const int64_t activations = rest.activations + 2 * hidden_;
  const int64_t words = rest.words + state_width_ + joins_width_;
  return rows * (activations * SizeOf(activation_dtype) + words * 4) + kMostViews * Arena::kAlignment;
}

Junction::Junction(Builder& builder, const std::string& norm, const std::string& mixer, Before before)
    : streams_(builder.config().streams),
      eps_(builder.config().eps),
      update_scale_(builder.config().residual_scale),
      before_(before),
      norm_(&builder.DeclareNorm(norm, builder.config().hidden)) {
  if (!streams_.mixed()) return;
  const int64_t mixes = streams_.count + (before == Before::kHead ? 0 : JoinsPerRow(streams_));
  const int64_t width = int64_t{streams_.count} * builder.config().hidden;
  fn_ = &builder.DeclareFloatMatrix(mixer + "_fn", mixes, width, std::sqrt(3.0F / static_cast<float>(width)));
  base_ = &builder.DeclareFloatVector(mixer + "_base", mixes);
  scale_ = &builder.DeclareFloatVector(mixer + "_scale", before == Before::kHead ? 1 : 3);
}

void Junction::Forward(const Step& step, Residual& residual) const {
  const bool started = std::exchange(residual.started, true);
  if (!streams_.mixed()) {
    return step.backend->Norm({.x = residual.update,
                               .residual = residual.state,
                               .x_scale = started ? update_scale_ : 1,
                               .weight = norm_->weight.values,
                               .eps = eps_,
                               .out = residual.normed});
  }
  step.backend->MixStreams({.update = residual.update,
                            .streams = residual.state,
                            .joins = started ? residual.joins : View{},
                            .fn = fn_->weight.values,
                            .base = base_->weight.values,
                            .scale = scale_->weight.values,
                            .iterations = streams_.iterations,
                            .mix_eps = streams_.eps,
                            .weight = norm_->weight.values,
                            .eps = eps_,
                            .next_joins = before_ == Before::kHead ? View{} : residual.joins,
                            .out = residual.normed});
}

}  // namespace moiety
