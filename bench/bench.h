// `moiety bench`.
#pragma once

#include <string>
#include <vector>

#include "core/status.h"
#include "parallel/world.h"
#include "runtime/options/options.h"

namespace moiety {

struct BenchOptions {
  // "decode": the whole engine. "experts": one expert layer of the model's shape. "attention": one sparse attention
  // layer, against a dense one. "balance": a skewed prefill load.
  std::string kind = "decode";
  std::vector<int> batch_sizes = {1};
  int input_len = 960;
  int output_len = 128;
  // For "decode", each is a run whose requests take turns among these adapters, named with commas between them.
  // For "experts", each is one of the layer benchmark's adapter modes. Without any there is one run, with no adapter.
  std::vector<std::string> mixes;
  std::string output;  // For the figures as JSON; standard output if empty.
};

// Collective.
Status RunBench(const BenchOptions& bench, const EngineOptions& options, World& world);

}  // namespace moiety
