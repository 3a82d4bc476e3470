// Each large allocation is a region of virtual memory of its own, and small ones share a region. A sleep that keeps the
// contents "parks" them: it copies them to the host, in pieces of 64 MiB on several threads.
#include "kernels/cuda/arena.h"

#include <algorithm>
#include <atomic>

#include "core/host_memory.h"
#include "core/parallel_for.h"
#include "kernels/cuda/virtual_memory.h"

namespace moiety::cuda {
namespace {

constexpr int64_t kPieceBytes = 64 << 20;
constexpr int kMostThreads = 12;  // Enough to fill a PCIe link.

}  // namespace

struct Arena::Region {
  std::unique_ptr<VirtualMemory> memory;
  std::vector<Buffer> parked;  // The contents while asleep, if they are kept, in pieces.
  bool asleep = false;
};

Status Arena::ForParkedPieces(const Regions& regions, const PieceWork& work) const {
  std::vector<std::pair<View, Buffer*>> pieces;
  for (const auto& region : regions) {
    const View all = View::Dense(region->memory->data(), DType::kU8, 1, region->memory->reserved());
    for (int64_t i = 0; i < std::ssize(region->parked); ++i) {
      pieces.emplace_back(all.Cols(i * kPieceBytes, std::min(kPieceBytes, all.cols - i * kPieceBytes)),
                          &region->parked[i]);
    }
  }
  return ParallelFor(std::ssize(pieces), {std::min(CoresFor(), kMostThreads)}, [&](int, int64_t i) {
    cudaSetDevice(gpu_);
    return work(pieces[i].first, *pieces[i].second);
  });
}

StatusOr<std::shared_ptr<Arena::Region>> Arena::NewRegion(int64_t bytes) {
  auto region = std::make_shared<Region>();
  ASSIGN_OR_RETURN(region->memory, VirtualMemory::Reserve(gpu_, bytes));
  RETURN_IF_ERROR(region->memory->Grow(bytes));
  RETURN_IF_ERROR(transfers_.Zero(region->memory->data(), region->memory->reserved()));
  std::erase_if(regions_, [](const auto& other) { return other.expired(); });
  regions_.push_back(region);
  return region;
}

Arena::Regions Arena::LiveRegions() {
  Regions live;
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

Status Arena::Park(const Regions& regions) {
  std::atomic<int64_t> to_come = 0;
  for (const auto& region : regions) {
    region->parked.resize(CeilDiv(region->memory->reserved(), kPieceBytes));
    to_come += region->memory->reserved();
  }
  return ForParkedPieces(regions, [&](const View& piece, Buffer& host) -> Status {
    // Checked again for each piece, since the host's other ranks are taking memory at the same time.
    RETURN_IF_ERROR(RequireHostBytes(to_come, "keeping the weights", "sleep at level 2"));
    ASSIGN_OR_RETURN(host, AllocatePages(piece.cols));
    to_come -= piece.cols;
    return transfers_.Copy(piece, View::Dense(host.get(), DType::kU8, 1, piece.cols));
  });
}

Status Arena::Sleep(bool keep) {
  const std::lock_guard lock(mutex_);
  const auto regions = LiveRegions();
  auto awake = regions;
  std::erase_if(awake, [](const auto& region) { return region->asleep; });
  // Everything is parked before anything is unmapped, so that a failure leaves the memory in place.
  Status status = keep ? Park(awake) : OkStatus();
  for (const auto& region : regions) {
    if (status.ok()) {
      region->memory->Unmap();
      region->asleep = true;
    }
    if (!keep || !region->asleep) region->parked.clear();
  }
  return status;
}

Status Arena::Wake() {
  const std::lock_guard lock(mutex_);
  auto regions = LiveRegions();
  std::erase_if(regions, [](const auto& region) { return !region->asleep; });
  for (const auto& region : regions) {
    VirtualMemory& memory = *region->memory;
    RETURN_IF_ERROR(memory.Grow(memory.reserved()));
    if (region->parked.empty()) RETURN_IF_ERROR(transfers_.Zero(memory.data(), memory.reserved()));
  }
  RETURN_IF_ERROR(ForParkedPieces(regions, [&](const View& piece, Buffer& host) {
    return transfers_.Copy(View::Dense(host.get(), DType::kU8, 1, piece.cols), piece);
  }));
  for (const auto& region : regions) {
    region->parked.clear();
    region->asleep = false;
  }
  return OkStatus();
}

}  // namespace moiety::cuda
