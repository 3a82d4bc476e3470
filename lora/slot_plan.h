// Plans the adapter slots, each of which is device memory for one adapter: how many there are, which weights they have
// room for and at what LoRA rank. It also checks whether an adapter fits them.
#pragma once

#include <array>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "lora/adapter.h"
#include "lora/layout.h"
#include "lora/model_targets.h"

namespace moiety {

struct SlotFlags {
  int max_loras = -1;     // -1 if the flag is not given.
  int max_lora_rank = 0;  // 0 if the flag is not given.
  std::vector<std::string> target_modules;
  bool serving = false;  // Adapters may arrive later.
};

// What an adapter slot reserves for one target.
struct TargetRoom {
  // The highest LoRA rank that each part takes, or 0. A fused gate and up may have twice that, up to `max_rank`.
  std::array<int, kMaxLoraParts> ranks = {};
  std::array<int, kMaxLoraParts> shared_ranks = {};
  int max_rank = 0;  // Rounded up to kLoraRankAlignment.
  bool replaces = false;

  bool bound() const { return max_rank > 0; }
};

// Every rank makes the same plan, except for `slot_bytes`.
struct SlotPlan {
  int slots = 0;
  int64_t slot_bytes = 0;
  std::vector<TargetRoom> rooms;  // One for each target.
  std::string summary;

  int64_t bytes() const { return slots * slot_bytes; }
};

// Says whether the adapter slots may take `bytes` in all, and with `comfortably` whether plenty would remain for the KV
// cache. It may be a collective: ranks that get the same answers call it equally often.
using FitsMemory = std::function<bool(int64_t bytes, bool comfortably)>;

// `named` are the adapters to load at start. They still have to pass CheckRoom.
StatusOr<SlotPlan> PlanSlots(const SlotFlags& flags, std::span<const Adapter* const> named, const ModelTargets& model,
                             const Sharding& sharding, const FitsMemory& fits);

// The bytes of an adapter slot that the adapter fills on this rank.
int64_t PackedBytes(const Adapter& adapter, const ModelTargets& model, const Sharding& sharding);

// Refuses an adapter that does not fit an adapter slot, naming the flag to change.
Status CheckRoom(const SlotPlan& plan, const Adapter& adapter, const ModelTargets& model, const Sharding& sharding);

// The lowest LoraStages at which a step applies all of the adapter.
LoraStages StagesOf(const Adapter& adapter, const ModelTargets& model);

}  // namespace moiety
