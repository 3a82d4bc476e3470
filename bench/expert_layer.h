// Times one expert layer, router included, on random weights.
#pragma once

#include <cstdint>
#include <string>

#include "kernels/backend.h"

namespace moiety {

struct ExpertLayerShape {
  int hidden = 0;
  int width = 0;
  int experts = 0;
  int top_k = 0;
  WeightFormat format = WeightFormat::kPlain;
  bool twelve_bits = false;      // Plain weights are stored in 12 bits where they can be.
  bool fp8_activations = false;  // Whether the back end uses them at this number of tokens.
};

// Which adapters the timed layer runs with. They have LoRA rank 16, on every expert's gate, up and down projections.
enum class ExpertAdapters {
  kNone,   // "none": no adapter stage is launched.
  kEmpty,  // "empty": every row has an adapter whose records are empty, so the adapter stages run but exit early.
  kZeros,  // "zeros": the adapter's factors are zeros, which gives the same result without the early exit.
  kOne,    // "one": one adapter on every row.
  kFour,   // "four": rows take turns among four.
};

StatusOr<ExpertAdapters> ParseExpertAdapters(const std::string& name);

// The figures of one layer.
struct ExpertLayerFigures {
  double seconds = 0;           // The median over the replays.
  double distinct_experts = 0;  // How many experts get at least one token, as a mean over the layers.
  double bytes = 0;             // Of the router and the distinct experts; adapters are not counted.
  double flops = 0;
  double error = 0;  // The largest relative error of the checked rows, against the CPU back end.
};

// Times a graph of several layers, which together read more weights than any cache holds. Fails if the output of the
// timed run is wrong.
StatusOr<ExpertLayerFigures> TimeExpertLayer(Backend& backend, const ExpertLayerShape& shape, int tokens,
                                             ExpertAdapters adapters);

}  // namespace moiety
