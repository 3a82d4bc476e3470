// The entry point and options of `moiety bench`, which times the engine or one of its layers and writes JSON.
#pragma once

#include <string>
#include <vector>

#include "core/status.h"
#include "parallel/world.h"
#include "runtime/options/options.h"

namespace moiety {

struct BenchOptions {
  // "decode": the whole engine. "experts": one expert layer of the model's shape. "attention": one sparse attention
  // layer, against a dense one. "recurrence": the prefill of one recurrent layer. "balance": a skewed prefill load.
  // "drafts": the cost of suffix drafts.
  std::string kind = "decode";
  std::vector<int> batch_sizes = {1};
  int input_len = 960;
  int output_len = 128;
  int routed_len = 0;  // See DecodeWorkload.
  // One run for each entry, or a single run without adapters if there is none. For "decode", an entry is a
  // comma-separated list of adapters, among which the requests take turns. For "experts", it is the name of an
  // ExpertAdapters mode (see expert_layer.h).
  std::vector<std::string> mixes;
  std::string output;  // For the figures as JSON; standard output if empty.
};

// Every rank must call this. Rank 0 writes the figures.
Status RunBench(const BenchOptions& bench, const EngineOptions& options, World& world);

}  // namespace moiety
