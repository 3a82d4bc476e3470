// The residual state, and the junctions at which sublayers read it and add to it.
#pragma once

#include <string>

#include "runtime/layers/builder.h"
#include "runtime/layers/step.h"

namespace moiety {

// A step's rows on their way through a stack of layers. An update is added by the junction after it, together with the
// norm that the next sublayer needs.
struct Residual {
  View state;   // Dense F32 [rows, streams * hidden].
  View normed;  // The next sublayer's input.
  View update;  // The last sublayer's output.
  View joins;   // Under hyper-connections: see MixStreamsArgs.
  bool started = false;
};

class ResidualShape {
 public:
  explicit ResidualShape(const ModelConfig& config);

  // Takes the views from `scratch`, and zeroes `state`. The first junction adds `update`, such as the embedding, to
  // every stream as it is.
  Residual Start(const Step& step, Scratch& scratch) const;
  // For a Residual and, beyond it, what `rest` takes.
  int64_t ScratchBytes(ScratchNeed rest, int64_t rows, DType activation_dtype) const;

 private:
  int64_t hidden_;
  int64_t state_width_;
  int64_t joins_width_;
};

// Adds `update` to the state, and gives `normed`: plainly, or through hyper-connections if the model has them.
class Junction {
 public:
  enum class Before { kSublayer, kHead };

  // Hyper-connections' tensors are `mixer` followed by "_fn", "_base" and "_scale".
  Junction(Builder& builder, const std::string& norm, const std::string& mixer = "", Before before = Before::kHead);

  void Forward(const Step& step, Residual& residual) const;

 private:
  StreamsConfig streams_;
  float eps_;
  float update_scale_;
  Before before_;
  const Storage* norm_;
  const Storage* fn_ = nullptr;
  const Storage* base_ = nullptr;
  const Storage* scale_ = nullptr;
};

}  // namespace moiety
