// What the adapter code needs to know of the flags and of the model.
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

// The status with the adapter's name before its message.
Status AboutAdapter(const Status& status, const std::string& name);

}  // namespace moiety
