// The adapter slots of one rank. An adapter slot is a block of device memory for one adapter's factors, and a table of
// records (LoraFactors) that tell the kernels where in that block each layer's and expert's factors are.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "eplb/placement.h"
#include "kernels/device.h"
#include "lora/slot_plan.h"

namespace moiety {

// Except for Fill, calls come from the rank's main thread.
class SlotPool {
 public:
  // Reserves the plan's memory and points the bindings of `targets` at the records. The references must outlive the
  // pool.
  static StatusOr<std::unique_ptr<SlotPool>> Create(const SlotPlan& plan, std::deque<LoraTarget>& targets,
                                                    const Placement& placement, const Sharding& sharding,
                                                    Device& device, int threads);
  SlotPool(const SlotPool&) = delete;
  SlotPool& operator=(const SlotPool&) = delete;

  // A load is BeginLoad, Fill and EndLoad. No step launched between the first and the last may use the adapter slot.

  // The adapter must have passed CheckRoom. After Fill, the pool does not keep it alive.
  void BeginLoad(int slot, std::shared_ptr<const Adapter> adapter);
  // Any thread. Waits for the device work that was queued before BeginLoad, then copies this rank's share of the
  // adapter to the device while later steps run.
  Status Fill(int slot);
  // If the adapter slot was `filled`, queues the factors of the experts that have moved here since BeginLoad.
  Status EndLoad(int slot, bool filled);

  // Loads every adapter slot with its adapter again, after the device memory has been discarded.
  Status Refill();
  // Queues, for each loaded adapter slot, the factors of this layer's experts that have just moved here.
  Status RefreshExperts(int moe_layer);

 private:
  struct Slot {
    std::weak_ptr<const Adapter> adapter;       // Once it has expired, no step will use the contents again.
    std::vector<std::vector<int32_t>> experts;  // [MoE layer][expert slot]: the expert whose factors are there.
    std::unique_ptr<Event> last_read;           // Comes after the last step that may read the previous contents.
    bool loading = false;
    std::shared_ptr<const Adapter> to_fill;  // From BeginLoad until Fill.
  };
  // Pinned memory for queued copies, which is free again once `used` is done.
  struct Staging {
    Buffer memory;
    int64_t bytes = 0;
    std::unique_ptr<Event> used;
  };

  SlotPool(std::deque<LoraTarget>& targets, const Placement& placement, const Sharding& sharding, Device& device);

  Status Allocate(const SlotPlan& plan, int threads);
  std::vector<int32_t> LocalExperts(int moe_layer) const;
  int64_t RecordsPerSlot(const LoraTarget& target) const;
  LoraFactors* Records(size_t target, int slot) const;
  Status CopyToDevice(int slot, const Adapter& adapter);
  Status Refresh(int slot, int moe_layer);
  StatusOr<Staging*> IdleStaging(int64_t bytes);

  std::deque<LoraTarget>& targets_;
  const Placement& placement_;
  Sharding sharding_;
  Device& device_;
  int64_t slot_stride_ = 0;
  Buffer factors_;
  Buffer records_;
  std::vector<std::vector<uintptr_t>> addresses_;  // [adapter slot][target]: where its factors start.

  std::mutex handoff_mutex_;     // Passes a loading adapter slot from the main thread to Fill's thread and back.
  std::mutex fill_mutex_;        // One Fill at a time has `buffers_`.
  std::vector<Buffer> buffers_;  // Pinned, one for each thread.
  std::deque<Staging> staging_;  // Never freed, since freeing pinned memory would wait for the device.
  std::vector<Slot> slots_;
};

}  // namespace moiety
