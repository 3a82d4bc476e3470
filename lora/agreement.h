// Whether an adapter's tensors are the ones that its config promises. A trainer that drops some on the way out would
// otherwise be served a different policy in silence.
#pragma once

#include <string>

#include "lora/adapter.h"
#include "lora/config.h"
#include "lora/model_targets.h"

namespace moiety {

// Whether target_parameters names these routed experts, which then need no entry in target_modules.
bool TargetsAllExperts(const AdapterConfig& config, const LoraTarget& target);

// False if the config rules out factors on a dense or shared site, which the file calls `module`.
bool IsExpected(const AdapterConfig& config, const ModelTargets& model, const Site& site, const std::string& module);

// Refuses a listed target or saved module with no tensors at all, and a layer with only some of its targeted experts.
// Other targeted modules without tensors become a warning.
Status CheckAgreement(const AdapterConfig& config, const ModelTargets& model, Adapter& adapter);

}  // namespace moiety
