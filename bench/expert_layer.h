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
  bool fp8_activations = false;  // Whether the back end uses them at this number of tokens.
};

// Adapters have rank 16 and cover every expert's gate, up and down.
enum class ExpertAdapters {
  kNone,   // "none": no adapter stage is launched.
  kEmpty,  // "empty": the stages run and every row has an adapter, but its records are empty, so they exit early.
  kZeros,  // "zeros": the same result without early exit, since the records point at factors of zeros.
  kOne,    // "one": one adapter on every row.
  kFour,   // "four": rows take turns among four.
};

StatusOr<ExpertAdapters> ParseExpertAdapters(const std::string& name);

// Each is for one layer.
struct ExpertLayerFigures {
  double seconds = 0;           // The median.
  double distinct_experts = 0;  // The mean.
  double bytes = 0;             // Of the router and the distinct experts; adapters are not counted.
  double flops = 0;
  double error = 0;  // The greatest relative distance of a sampled row from the CPU back end's.
};

// Replays a graph of several layers, which rotate through more weights than any cache holds. Fails if the output that
// was timed is wrong.
StatusOr<ExpertLayerFigures> TimeExpertLayer(Backend& backend, const ExpertLayerShape& shape, int tokens,
                                             ExpertAdapters adapters);

}  // namespace moiety
