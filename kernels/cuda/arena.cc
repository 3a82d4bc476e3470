#include "kernels/cuda/arena.h"

#include <new>

#include "core/text.h"
#include "kernels/cuda/virtual_memory.h"

namespace moiety::cuda {

struct Arena::Region {
  std::unique_ptr<VirtualMemory> memory;
  std::unique_ptr<char[]> parked;  // The contents while asleep, if they are kept.
  bool asleep = false;

  View OnDevice() const { return View::Dense(memory->data(), DType::kU8, 1, memory->reserved()); }
  View OnHost() const { return View::Dense(parked.get(), DType::kU8, 1, memory->reserved()); }
};

StatusOr<std::shared_ptr<Arena::Region>> Arena::NewRegion(int64_t bytes) {
  auto region = std::make_shared<Region>();
  ASSIGN_OR_RETURN(region->memory, VirtualMemory::Reserve(gpu_, bytes));
  RETURN_IF_ERROR(region->memory->Grow(bytes));
  RETURN_IF_ERROR(transfers_.Zero(region->memory->data(), region->memory->reserved()));
  std::erase_if(regions_, [](const auto& other) { return other.expired(); });
  regions_.push_back(region);
  return region;
}

std::vector<std::shared_ptr<Arena::Region>> Arena::LiveRegions() {
  std::vector<std::shared_ptr<Region>> live;
  for (const auto& weak : regions_) {
    if (auto region = weak.lock()) live.push_back(std::move(region));
  }
  return live;
}

StatusOr<Buffer> Arena::Allocate(int64_t bytes) {
  constexpr int64_t kAlignment = 256;
  const std::lock_guard lock(mutex_);
  if (bytes > VirtualMemory::kGranule / 2) {
    ASSIGN_OR_RETURN(const auto region, NewRegion(bytes));
    return Buffer(region, region->memory->data());
  }
  std::shared_ptr<Region> region = shared_.lock();
  if (region == nullptr || region->asleep || shared_used_ + bytes > VirtualMemory::kGranule) {
    ASSIGN_OR_RETURN(region, NewRegion(VirtualMemory::kGranule));
    shared_ = region;
    shared_used_ = 0;
  }
  char* data = region->memory->data() + shared_used_;
  shared_used_ += RoundUp(bytes, kAlignment);
  return Buffer(region, data);
}

Status Arena::Sleep(bool keep) {
  const std::lock_guard lock(mutex_);
  const auto regions = LiveRegions();
  // Everything is parked before anything is unmapped, so that a failure leaves the memory in place.
  Status status;
  for (const auto& region : regions) {
    if (!keep || region->asleep || !status.ok()) continue;
    region->parked.reset(new (std::nothrow) char[region->memory->reserved()]);
    status = region->parked == nullptr
                 ? absl::ResourceExhaustedError(
                       absl::StrCat("the host has no room for another ", BytesText(region->memory->reserved())))
                 : transfers_.Copy(region->OnDevice(), region->OnHost());
  }
  for (const auto& region : regions) {
    if (status.ok()) {
      region->memory->Unmap();
      region->asleep = true;
    }
    if (!keep || !region->asleep) region->parked.reset();
  }
  return status;
}

Status Arena::Wake() {
  const std::lock_guard lock(mutex_);
  for (const auto& region : LiveRegions()) {
    if (!region->asleep) continue;
    VirtualMemory& memory = *region->memory;
    RETURN_IF_ERROR(memory.Grow(memory.reserved()));
    RETURN_IF_ERROR(region->parked != nullptr ? transfers_.Copy(region->OnHost(), region->OnDevice())
                                              : transfers_.Zero(memory.data(), memory.reserved()));
    region->parked.reset();
    region->asleep = false;
  }
  return OkStatus();
}

}  // namespace moiety::cuda
