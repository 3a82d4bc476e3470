#include "runtime/adapters/slot_pool.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "core/parallel_for.h"
#include "core/text.h"
#include "lora/pack.h"
#include "parallel/wait.h"

namespace moiety {
namespace {

constexpr int64_t kBufferBytes = 4 << 20;
constexpr int64_t kSlotAlignment = 256;

View Bytes(void* data, int64_t bytes) { return View::Dense(data, DType::kU8, 1, bytes); }
View Bytes(uintptr_t address, int64_t bytes) { return Bytes(reinterpret_cast<void*>(address), bytes); }

int64_t RecordBytes(size_t count) { return static_cast<int64_t>(count * sizeof(LoraFactors)); }

Status WaitFor(Event& event) {
  for (Backoff backoff;; backoff.Pause()) {
    ASSIGN_OR_RETURN(const bool done, event.Done());
    if (done) return OkStatus();
  }
}

}  // namespace

SlotPool::SlotPool(std::deque<LoraTarget>& targets, const Placement& placement, const Sharding& sharding,
                   Device& device)
    : targets_(targets), placement_(placement), sharding_(sharding), device_(device) {}

StatusOr<std::unique_ptr<SlotPool>> SlotPool::Create(const SlotPlan& plan, std::deque<LoraTarget>& targets,
                                                     const Placement& placement, const Sharding& sharding,
                                                     Device& device, int threads) {
  std::unique_ptr<SlotPool> pool(new SlotPool(targets, placement, sharding, device));
  if (plan.slots > 0) {
    RETURN_IF_ERROR(WithContext(pool->Allocate(plan, threads), "no memory for adapter slots (see --max-loras)"));
  }
  return pool;
}

Status SlotPool::Allocate(const SlotPlan& plan, int threads) {
  slot_stride_ = RoundUp(std::max<int64_t>(plan.slot_bytes, 1), kSlotAlignment);
  ASSIGN_OR_RETURN(factors_, device_.Allocate(plan.slots * slot_stride_, MemoryTag::kWeights));
  int64_t records = 1;
  for (size_t i = 0; i < targets_.size(); ++i) {
    if (plan.rooms[i].bound()) records += plan.slots * RecordsPerSlot(targets_[i]) * targets_[i].base.groups;
  }
  ASSIGN_OR_RETURN(records_, device_.Allocate(RecordBytes(records), MemoryTag::kWeights));
  buffers_.resize(std::min<int64_t>(threads, CeilDiv(slot_stride_, kBufferBytes)));
  for (Buffer& buffer : buffers_) {
    ASSIGN_OR_RETURN(buffer, device_.AllocateHost(std::min(kBufferBytes, slot_stride_)));
  }
  slots_.resize(plan.slots);
  for (Slot& slot : slots_) slot.last_read = device_.NewEvent();
  addresses_.assign(plan.slots, std::vector<uintptr_t>(targets_.size()));

  const auto* table = static_cast<const LoraFactors*>(records_.get());
  for (size_t i = 0; i < targets_.size(); ++i) {
    const TargetRoom& room = plan.rooms[i];
    if (!room.bound()) continue;
    targets_[i].binding = {table, plan.slots, room.max_rank, sharding_.Reduces(targets_[i]), room.replaces};
    table += plan.slots * RecordsPerSlot(targets_[i]) * targets_[i].base.groups;
  }
  return OkStatus();
}

std::vector<int32_t> SlotPool::LocalExperts(int moe_layer) const {
  const auto first = placement_.layers[moe_layer].begin() + sharding_.topology.ep_rank() * sharding_.expert_slots;
  return {first, first + sharding_.expert_slots};
}

int64_t SlotPool::RecordsPerSlot(const LoraTarget& target) const {
  return std::ssize(target.base.parts) * (target.base.routed() ? sharding_.expert_slots : 1);
}

LoraFactors* SlotPool::Records(size_t target, int slot) const {
  return const_cast<LoraFactors*>(targets_[target].binding.table) + slot * RecordsPerSlot(targets_[target]);
}

void SlotPool::BeginLoad(int slot, std::shared_ptr<const Adapter> adapter) {
  const std::lock_guard lock(handoff_mutex_);
  Slot& state = slots_[slot];
  MOIETY_CHECK(!state.loading, "adapter slot ", slot, " is being filled already");
  state.loading = true;
  state.adapter = adapter;
  state.to_fill = std::move(adapter);
  state.experts.clear();
  for (int layer = 0; layer < std::ssize(placement_.layers); ++layer) state.experts.push_back(LocalExperts(layer));
  state.last_read->Record();
}

Status SlotPool::Fill(int slot) {
  std::unique_lock handoff(handoff_mutex_);
  const std::shared_ptr<const Adapter> adapter = std::move(slots_[slot].to_fill);
  handoff.unlock();
  Status status = CopyToDevice(slot, *adapter);
  const std::lock_guard hand_back(handoff_mutex_);
  return status;
}

Status SlotPool::CopyToDevice(int slot, const Adapter& adapter) {
  const std::lock_guard lock(fill_mutex_);
  const std::vector<std::vector<int32_t>>& experts = slots_[slot].experts;
  const uintptr_t start = reinterpret_cast<uintptr_t>(factors_.get()) + slot * slot_stride_;
  const auto threads = static_cast<int>(buffers_.size());
  const auto for_bound_targets = [&](const std::function<void(int64_t)>& work) {
    return ParallelFor(std::ssize(targets_), {threads}, [&](int, int64_t i) {
      if (targets_[i].binding.table != nullptr) work(i);
      return OkStatus();
    });
  };
  std::vector<int64_t> sizes(targets_.size());
  RETURN_IF_ERROR(for_bound_targets(
      [&](int64_t i) { sizes[i] = TargetLayout(targets_[i], adapter.targets[i], sharding_).bytes(); }));
  std::exclusive_scan(sizes.begin(), sizes.end(), addresses_[slot].begin(), start);
  MOIETY_CHECK(std::reduce(sizes.begin(), sizes.end()) <= slot_stride_, "an adapter is larger than its slot");

  std::vector<std::vector<Block>> blocks(targets_.size());
  std::vector<std::vector<LoraFactors>> records(targets_.size());
  RETURN_IF_ERROR(for_bound_targets([&](int64_t i) {
    const LoraTarget& target = targets_[i];
    const TargetLayout layout(target, adapter.targets[i], sharding_, addresses_[slot][i]);
    records[i] = layout.LayOut(target.base.routed() ? std::span(experts[target.base.moe_layer]) : std::span<int32_t>(),
                               blocks[i]);
  }));
  std::vector<Batch> batches;
  for (const std::vector<Block>& own : blocks)
    std::ranges::copy(MakeBatches(own, kBufferBytes), std::back_inserter(batches));

  RETURN_IF_ERROR(WaitFor(*slots_[slot].last_read));
  RETURN_IF_ERROR(ParallelFor(std::ssize(batches), {threads}, [&](int thread, int64_t index) {
    const Batch& batch = batches[index];
    MOIETY_CHECK(batch.bytes() <= kBufferBytes, "a row of an adapter has ", BytesText(batch.bytes()));
    Pack(batch, static_cast<std::byte*>(buffers_[thread].get()));
    return device_.Transfer(Bytes(buffers_[thread].get(), batch.bytes()), Bytes(batch.address(), batch.bytes()));
  }));
  return ParallelFor(std::ssize(records), {threads}, [&](int, int64_t i) {
    if (records[i].empty()) return OkStatus();
    const int groups = targets_[i].base.groups;
    const int64_t bytes = RecordBytes(records[i].size()) / groups;
    return device_.Transfer(View::Dense(records[i].data(), DType::kU8, groups, bytes),
                            {Records(i, slot), DType::kU8, groups, bytes, bytes * std::ssize(slots_)});
  });
}

Status SlotPool::EndLoad(int slot, bool filled) {
  const std::lock_guard lock(handoff_mutex_);
  Slot& state = slots_[slot];
  state.loading = false;
  if (!filled) state.adapter.reset();
  for (int layer = 0; layer < std::ssize(state.experts); ++layer) RETURN_IF_ERROR(Refresh(slot, layer));
  return OkStatus();
}

Status SlotPool::Refill() {
  for (int slot = 0; slot < std::ssize(slots_); ++slot) {
    std::shared_ptr<const Adapter> adapter = slots_[slot].adapter.lock();
    if (adapter == nullptr) continue;
    BeginLoad(slot, std::move(adapter));
    Status status = Fill(slot);
    status.Update(EndLoad(slot, status.ok()));
    RETURN_IF_ERROR(status);
  }
  return OkStatus();
}

Status SlotPool::RefreshExperts(int moe_layer) {
  for (int slot = 0; slot < std::ssize(slots_); ++slot) {
    if (!slots_[slot].loading) RETURN_IF_ERROR(Refresh(slot, moe_layer));
  }
  return OkStatus();
}

Status SlotPool::Refresh(int slot, int moe_layer) {
  Slot& state = slots_[slot];
  const std::shared_ptr<const Adapter> adapter = state.adapter.lock();
  if (adapter == nullptr) return OkStatus();
  const std::vector<int32_t> experts = LocalExperts(moe_layer);
  if (experts == state.experts[moe_layer]) return OkStatus();

  // All records of a target are written again, but only the factors of the expert slots that changed.
  std::vector<Block> blocks;
  std::vector<Block> unchanged;
  std::vector<std::pair<LoraFactors*, std::vector<LoraFactors>>> tables;
  for (size_t i = 0; i < targets_.size(); ++i) {
    const LoraTarget& target = targets_[i];
    if (target.base.moe_layer != moe_layer || !adapter->targets[i].adapted()) continue;
    const TargetLayout layout(target, adapter->targets[i], sharding_, addresses_[slot][i]);
    const std::span records(tables.emplace_back(Records(i, slot), RecordsPerSlot(target)).second);
    const size_t parts = target.base.parts.size();
    for (int local = 0; local < sharding_.expert_slots; ++local) {
      layout.LayOutExpert(local, experts[local], experts[local] == state.experts[moe_layer][local] ? unchanged : blocks,
                          records.subspan(local * parts, parts));
    }
  }
  if (tables.empty()) return OkStatus();

  const std::vector<Batch> batches = MakeBatches(blocks, kBlockBytes);
  std::vector<int64_t> offsets = {0};
  for (const Batch& batch : batches) offsets.push_back(offsets.back() + RoundUp(batch.bytes(), kBlockAlignment));
  int64_t bytes = offsets.back();
  for (const auto& [to, records] : tables) bytes += RecordBytes(records.size());
  ASSIGN_OR_RETURN(Staging* const staging, IdleStaging(bytes));
  auto* host = static_cast<std::byte*>(staging->memory.get());
  const auto threads = static_cast<int>(std::min(std::ssize(buffers_), CeilDiv(bytes, kBlockBytes)));
  RETURN_IF_ERROR(ParallelFor(std::ssize(batches), {threads}, [&](int, int64_t index) {
    Pack(batches[index], host + offsets[index]);
    return OkStatus();
  }));
  for (size_t i = 0; i < batches.size(); ++i) {
    device_.Copy(Bytes(host + offsets[i], batches[i].bytes()), Bytes(batches[i].address(), batches[i].bytes()));
  }
  host += offsets.back();
  for (const auto& [to, records] : tables) {
    const int64_t size = RecordBytes(records.size());
    std::memcpy(host, records.data(), size);
    device_.Copy(Bytes(host, size), Bytes(to, size));
    host += size;
  }
  staging->used->Record();
  state.experts[moe_layer] = experts;
  return OkStatus();
}

StatusOr<SlotPool::Staging*> SlotPool::IdleStaging(int64_t bytes) {
  for (Staging& staging : staging_) {
    if (staging.bytes < bytes) continue;
    ASSIGN_OR_RETURN(const bool idle, staging.used->Done());
    if (idle) return &staging;
  }
  const auto size = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes)));
  ASSIGN_OR_RETURN(Buffer memory, device_.AllocateHost(size));
  return &staging_.emplace_back(Staging{std::move(memory), size, device_.NewEvent()});
}

}  // namespace moiety
