// Works out the engine's limits at start-up, from its flags, its model and the free memory.
#pragma once

#include <optional>

#include "parallel/exchange_plan.h"
#include "parallel/split_product.h"
#include "runtime/models/model.h"
#include "runtime/options/options.h"

namespace moiety {

// Checks the flags and chooses every limit except the size of the KV cache.
StatusOr<EngineLimits> ChooseLimits(const EngineOptions& options, const Model& model, bool on_gpu);

// The token exchange of a model with experts, assuming that the GPUs of a host can use each other's memory.
ExchangeOptions ChooseExchange(const EngineOptions& options, const Model& model, const EngineLimits& limits,
                               int ranks_per_host, bool on_gpu);

// How the groups of a host split the LM head among them, if the exchange has peer memory. Nothing if they never do.
std::optional<SplitProduct::Shape> ChooseSplitHead(const EngineOptions& options, const Model& model,
                                                   int ranks_per_host);

// Sizes the KV cache's pools, whose pages take `page_bytes` each. If they cannot hold one sequence of the model's whole
// context, it lowers `max_model_len`, or fails if the user gave --max-model-len.
Status ChoosePages(const EngineOptions& options, int64_t spare_bytes, const std::vector<int64_t>& page_bytes,
                   bool on_gpu, EngineLimits& limits);

}  // namespace moiety
