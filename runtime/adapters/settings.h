// Translates the engine's flags and parameter table into the plain inputs that lora/ works with.
#pragma once

#include "lora/slot_plan.h"
#include "runtime/options/options.h"
#include "runtime/weights/parameter_table.h"

namespace moiety {

ModelTargets TargetsOf(const ParameterTable& table);
Sharding ShardingOf(const EngineOptions& options, const ParameterTable& table, DType weight_dtype);
SlotFlags SlotFlagsOf(const EngineOptions& options);

// Refuses malformed and repeated names in --lora-modules, and more of them than --max-cpu-loras.
Status CheckNamedAdapters(const EngineOptions& options);

// The same status, with the adapter's name put before an error's message.
Status AboutAdapter(const Status& status, const std::string& name);

}  // namespace moiety
