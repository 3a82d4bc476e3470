// Works out, without a device, the memory that a rank needs to run steps.
#pragma once

#include "runtime/models/model.h"

namespace moiety {

// The most that a rank allocates besides weights, adapter slots and caches. The driver's and NCCL's own memory, and
// that of CUDA graphs, are not included. `max_lora_rank` is 0 without adapter slots.
StatusOr<int64_t> StepBytes(const EngineOptions& options, const Model& model, int max_lora_rank, bool on_gpu);

}  // namespace moiety
