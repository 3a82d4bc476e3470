// Replays recorded routes through each rank's own experts, one rank at a time.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/engine/executor.h"
#include "runtime/worker/worker.h"

namespace moiety {

// Summed over MoE layers.
struct ReplayFigures {
  double slowest_seconds = 0;
  double busiest_routes = 0;
  double mean_routes = 0;
};

// On every rank, before Worker::Start.
void AddReplayCommand(Worker& worker);

// On the step thread of an idle engine. `chosen` is logical ids, [tokens, MoE layers, top_k].
StatusOr<ReplayFigures> ReplayRoutes(Worker& worker, Executor& executor, const std::vector<int32_t>& chosen,
                                     int mixed_in);

}  // namespace moiety
