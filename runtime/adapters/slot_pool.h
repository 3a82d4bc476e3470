// The device slots of one rank: their memory, their records, and filling them.
#pragma once

#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <vector>

#include "eplb/placement.h"
#include "kernels/device.h"
#include "lora/slot_plan.h"

namespace moiety {

// For the thread that feeds the device's queue.
class SlotPool {
 public:
  // Reserves the plan's memory and binds `targets`. The references must outlive the pool.
  static StatusOr<std::unique_ptr<SlotPool>> Create(const SlotPlan& plan, std::deque<LoraTarget>& targets,
                                                    const Placement& placement, const Sharding& sharding,
                                                    Device& device, int threads);
  SlotPool(const SlotPool&) = delete;
  SlotPool& operator=(const SlotPool&) = delete;
  ~SlotPool();

  // Fills a slot on another thread, once the work queued so far is done. The adapter must have passed CheckRoom, and no
  // later step may use the slot until Poll says so.
  void Load(int slot, std::shared_ptr<const Adapter> adapter);
  // Whether the slot is still being filled; or why its last load failed.
  StatusOr<bool> Poll(int slot);
  // After it, Poll finds no slot being filled.
  void Wait();
  // Fills every slot with its adapter again, after the memory has been lost, and waits.
  Status Refill();
  // Lets go of an adapter that no step will use again.
  void Forget(const Adapter& adapter);

  // Queues what the placement's last changes to a layer ask of the filled slots. Those being filled catch up in Poll.
  Status RefreshExperts(int moe_layer);

 private:
  struct Slot {
    std::shared_ptr<const Adapter> adapter;
    std::vector<std::vector<int32_t>> experts;  // [MoE layer][expert slot]: whose factors it has.
    std::unique_ptr<Event> free;
    std::future<Status> load;
    Status status;
  };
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
  Status Fill(int slot, const Adapter& adapter, const std::vector<std::vector<int32_t>>& experts);
  Status Refresh(int slot, int moe_layer);
  StatusOr<Staging*> IdleStaging(int64_t bytes);

  std::deque<LoraTarget>& targets_;
  const Placement& placement_;
  Sharding sharding_;
  Device& device_;
  int64_t slot_stride_ = 0;
  Buffer factors_;
  Buffer records_;
  std::vector<std::vector<uintptr_t>> addresses_;  // [slot][target]. A load writes its own slot's.

  std::mutex fill_mutex_;        // One load at a time has the buffers.
  std::vector<Buffer> buffers_;  // Pinned, one for each thread.
  std::deque<Staging> staging_;  // Pinned, for queued copies. Kept, since freeing would wait for the device.
  std::vector<Slot> slots_;
};

}  // namespace moiety
