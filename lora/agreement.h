// Checks that an adapter has exactly the tensors that its config calls for. Without this, a trainer that drops some of
// them when it exports the adapter would be served another policy than the one that it trains.
#pragma once

#include <string>

#include "lora/adapter.h"
#include "lora/config.h"
#include "lora/model_targets.h"

namespace moiety {

// Whether target_parameters names these routed experts, which then need no entry in target_modules.
bool TargetsAllExperts(const AdapterConfig& config, const LoraTarget& target);

// False if the config rules out factors for a dense weight or a shared MLP. `module` is the file's own name for it.
bool IsExpected(const AdapterConfig& config, const ModelTargets& model, const Site& site, const std::string& module);

// Refuses an adapter that has no tensors for a module, a parameter or an expert that its config targets or saves.
Status CheckAgreement(const AdapterConfig& config, const ModelTargets& model, const Adapter& adapter);

}  // namespace moiety
