// The engine's limits, from its flags, its model and its memory.
#pragma once

#include "runtime/models/model.h"
#include "runtime/options/options.h"

namespace moiety {

// All but the pools.
StatusOr<EngineLimits> ChooseLimits(const EngineOptions& options, const Model& model, bool on_gpu);

// Sizes the pools, whose pages take `page_bytes`. If they cannot hold the model's whole context and no length was asked
// for, it lowers `max_model_len`.
Status ChoosePages(const EngineOptions& options, int64_t spare_bytes, const std::vector<int64_t>& page_bytes,
                   bool on_gpu, EngineLimits& limits);

}  // namespace moiety
