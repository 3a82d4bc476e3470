// What the device slots reserve, and whether an adapter fits one.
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
  int max_loras = -1;  // -1 and 0 mean "not given", in this order.
  int max_lora_rank = 0;
  std::vector<std::string> target_modules;
  bool serving = false;  // Adapters may arrive later.
};

struct TargetRoom {
  // The highest rank that each part takes, or 0. A fused gate and up may have twice that, up to `max_rank`.
  std::array<int, kMaxLoraParts> ranks = {};
  std::array<int, kMaxLoraParts> shared_ranks = {};
  int max_rank = 0;  // Padded.
  bool replaces = false;

  bool bound() const { return max_rank > 0; }
};

// The same on every rank, but for `slot_bytes`.
struct SlotPlan {
  int slots = 0;
  int64_t slot_bytes = 0;
  std::vector<TargetRoom> rooms;  // One for each target.
  std::string summary;

  int64_t bytes() const { return slots * slot_bytes; }
};

// Whether slots may take so many bytes. What the flags leave open is chosen to leave `comfortably` much for the rest.
// It is asked the same number of times on every rank, if it answers alike.
using FitsMemory = std::function<bool(int64_t bytes, bool comfortably)>;

// `named` are the adapters to load at start. They still have to pass CheckRoom.
StatusOr<SlotPlan> PlanSlots(const SlotFlags& flags, std::span<const Adapter* const> named, const ModelTargets& model,
                             const Sharding& sharding, const FitsMemory& fits);

// What the adapter takes of a slot on this rank.
int64_t PackedBytes(const Adapter& adapter, const ModelTargets& model, const Sharding& sharding);

// Refuses an adapter beyond the slots, naming the flag to change.
Status CheckRoom(const SlotPlan& plan, const Adapter& adapter, const ModelTargets& model, const Sharding& sharding);

// The first stage that runs all of the adapter.
LoraStages StagesOf(const Adapter& adapter, const ModelTargets& model);

}  // namespace moiety
