// The decode benchmark's check that the tokens which it timed were computed correctly.
//
// The tokens are scored again as a prompt, which takes other kernels, and the two sets of log-probabilities must agree.
// Dummy experts add little to the hidden state, so no fixed limit would notice wrong ones in every model. The tokens
// are therefore scored a third time with the experts swapped, and the limit follows from how much that changes.
#pragma once

#include <vector>

#include "bench/trace.h"
#include "runtime/worker/worker.h"

namespace moiety {

// Exchanges the weights of experts 2i and 2i + 1 in every layer, wherever a rank has both. Doing it twice undoes it.
inline constexpr StepCommand<NoRequest> kSwapExperts = {"swap experts"};
// Every rank calls this before it leads or follows.
void AddSwapExperts(Worker& worker);
Status SwapExperts(Engine& engine);

// Mean absolute differences between the log-probabilities of the same tokens.
struct LogprobGaps {
  double as_prompt = 0;             // Between decode and prefill.
  double with_swapped_experts = 0;  // Between two prefills, one with the experts swapped. 0 if none could be.
};

// `decoded` holds the outputs of `requests`.
StatusOr<LogprobGaps> CheckOutputs(Engine& engine, std::vector<Request> requests, const std::vector<Trace>& decoded);

}  // namespace moiety
