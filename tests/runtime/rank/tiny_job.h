// A whole engine job for the tests of the worker and the balancer: a tiny model with dummy weights, on the CPU, with a
// thread for each rank.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "runtime/rank/rank.h"

namespace moiety {

enum class TinyModel {
  kQwen3Moe,
  kQwen3MoeFp8,  // Its experts have scales.
  kDeepSeekV3,   // It has a dense layer, shared experts and a draft head.
};

inline constexpr int kTinyTopK = 4;

// Options for a job of tp_size x dp_size ranks, without expert parallelism.
EngineOptions TinyOptions(TinyModel model, int tp_size, int dp_size);

using AddHandlers = std::function<void(Worker& worker)>;

// Starts every rank, after `add_handlers` has run on it, and then runs `lead` on rank 0 while the others follow.
void RunTinyJob(const EngineOptions& options, const std::function<void(Worker& worker, Leader& leader)>& lead,
                const AddHandlers& add_handlers = nullptr);

struct Continuation {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;

  bool operator==(const Continuation&) const = default;
};

// Prompts of various lengths, some of which cross the end of a page while they are continued.
std::vector<std::vector<int32_t>> TinyPrompts(int count);

// Stands in for the scheduler, and continues each prompt greedily for `steps` tokens. Prompt i goes to data-parallel
// group i % groups. As in the engine, a step is launched before the previous one is collected. `between_steps` runs
// while a step is in flight.
std::vector<Continuation> Continue(Executor& executor, int groups, const std::vector<std::vector<int32_t>>& prompts,
                                   int steps, const std::function<void()>& between_steps = nullptr);

// The bytes of every shard of every parameter, by its name (with the logical expert's number) and its position.
using LogicalWeights = std::map<std::string, std::string>;

// Reads them from all ranks. The test fails if two copies of a shard differ.
LogicalWeights ReadLogicalWeights(Executor& executor);

// Calls `visit(name, live)` for each shard in this rank's memory, replicas included.
void ForEachShard(Worker& worker, const std::function<void(const std::string& name, View live)>& visit);

}  // namespace moiety
