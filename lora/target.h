// A base weight that adapters may adapt, and the device table through which kernels find their factors for it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/lora_args.h"
#include "parallel/sharded_weight.h"

namespace moiety {

// Which layers run adapter kernels in a step: none, only attention, or all. Each value includes those before it.
enum class LoraStages : uint8_t { kNone, kAttention, kAll };

// The pool of adapter slots fills this in once, before graphs are captured. LoraArgs explains the fields.
struct LoraBinding {
  // For each adapter slot, a record for each part of the weight, and for routed experts one for each local expert slot.
  // A weight with several groups has one such table after another, whose records share A. It is null if the adapter
  // slots reserve no room for this target.
  const LoraFactors* table = nullptr;
  int slots = 0;
  int max_rank = 0;
  bool reduce = false;  // The products with A are summed over the tensor-parallel group before B is applied.
  bool replaces = false;
};

// A part of a checkpoint that changes no result of the engine, so an adapter's tensors for it are skipped.
struct UnadaptedPart {
  std::string prefix;       // Of its module paths, with a final dot.
  std::string description;  // For messages.
};

inline constexpr char kDraftHeadPart[] = "the draft head";

struct LoraTarget {
  ShardedWeight base;
  LoraStages stage = LoraStages::kAll;  // The lowest value at which a step applies adapters to this weight.
  bool replaceable = false;             // An adapter may bring a whole new weight: routers, the embedding and the head.
  // A trainer's model may have no module for this weight, so a config may name it without any tensor adapting it.
  bool trainer_may_lack = false;
  // Module paths by which an adapter may adapt all parts at once, with their outputs stacked in B. For routed experts
  // these are the paths of the shared MLP.
  std::vector<std::string> fused_modules;
  // The other tensors of a replaceable module, such as a router's bias. PEFT saves them along with the weight.
  std::vector<std::string> companions;
  LoraBinding binding;
};

}  // namespace moiety
