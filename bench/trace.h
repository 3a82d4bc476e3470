// Runs requests on an engine, and records everything that comes back.
#pragma once

#include <chrono>
#include <cstdint>
#include <vector>

#include "runtime/engine/engine.h"

namespace moiety {

// All of one request's outputs.
struct Trace {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  std::vector<float> prompt_logprobs;
  std::vector<int32_t> routes;
  std::vector<std::chrono::steady_clock::time_point> times;  // When each token arrived.
};

// Returns once every request has finished, so it is not for the step thread. It empties the prefix cache first, so that
// two runs of one workload take the same steps.
StatusOr<std::vector<Trace>> TraceRequests(Engine& engine, std::vector<Request> requests);

}  // namespace moiety
