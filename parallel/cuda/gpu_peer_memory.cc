// PeerMemory on CUDA's virtual memory functions. Unlike CUDA IPC, they let a rank choose where a peer's memory is
// mapped. So the buffers lie at equal distances, and come back at the same addresses after a sleep, as CUDA graphs
// need.
#include <absl/cleanup/cleanup.h>
#include <unistd.h>

#include <algorithm>

#include "core/log.h"
#include "kernels/cuda/virtual_memory.h"
#include "parallel/cuda/communicators.h"
#include "parallel/cuda/peer_kernel.h"
#include "parallel/cuda/peer_links.h"
#include "parallel/descriptors.h"

namespace moiety {
namespace {

using cuda::VirtualMemory;

// A member's memory starts with the signals of the barrier, and its buffer follows.
constexpr int64_t kHeaderBytes = RoundUp(sizeof(PeerSignals), 1024);

class GpuPeerMemory final : public PeerMemory {
 public:
  GpuPeerMemory(World& world, Device& device, const std::vector<int>& members, int64_t bytes)
      : world_(world),
        device_(device),
        members_(members),
        stride_(RoundUp(kHeaderBytes + bytes, VirtualMemory::kGranule)),
        round_{.rank = static_cast<int>(std::ranges::find(members, world.rank()) - members.begin()),
               .ranks = static_cast<int>(members.size()),
               .blocks = 1,
               .deadline_nanoseconds = PeerDeadline(world.timeout_seconds())} {}

  Status Reserve() {
    if (round_.ranks > kMostPeers)
      return absl::UnavailableError(absl::StrCat("a host has over ", kMostPeers, " ranks"));
    int gpu = 0;
    RETURN_IF_ERROR(cuda::CudaStatus(cudaGetDevice(&gpu), "finding the GPU"));
    ASSIGN_OR_RETURN(memory_, VirtualMemory::Reserve(gpu, stride_ * round_.ranks));
    for (int member = 0; member < round_.ranks; ++member) round_.memory[member] = memory_->data() + member * stride_;
    return OkStatus();
  }

  Status TryLinks() { return TryPeerLinks(world_, device_, round_.rank, std::span(round_.memory, round_.ranks)); }

  char* data(int member) const override { return round_.memory[member] + kHeaderBytes; }
  int64_t stride() const override { return stride_; }

  void Signal() override { Launch(kPeerSignal); }
  void Wait() override { Launch(kPeerWait); }
  void Barrier() override { Launch(kPeerSignal | kPeerWait); }

  // The driver frees a member's memory once all have unmapped it.
  void Sleep() override { memory_->Unmap(); }

  Status Wake() override {
    Sleep();
    Status status = Map();
    if (!status.ok()) Sleep();
    return status;
  }

 private:
  Status Map() {
    int descriptor = -1;
    const absl::Cleanup closer = [&descriptor] { close(descriptor); };
    RETURN_IF_ERROR(world_.Agree(MapOwn(descriptor)));
    return ShareDescriptor(world_, members_, descriptor, [this](int member, int theirs) {
      return memory_->MapShared({member * stride_, stride_}, theirs);
    });
  }

  Status MapOwn(int& descriptor) {
    ASSIGN_OR_RETURN(descriptor, memory_->MapForSharing({round_.rank * stride_, stride_}));
    device_.Zero(View::Dense(round_.memory[round_.rank], DType::kU8, 1, stride_));
    return device_.Synchronize();
  }

  void Launch(int phases) {
    round_.phases = phases;
    const Status status = cuda::CudaStatus(LaunchPeerRound(round_, device_), "launching a barrier");
    if (!status.ok()) world_.Abort(absl::StrCat("the device of rank ", world_.rank(), " failed: ", status.message()));
  }

  World& world_;
  Device& device_;
  std::vector<int> members_;
  int64_t stride_;
  PeerRound round_;
  std::unique_ptr<VirtualMemory> memory_;  // Every member's, in order.
};

}  // namespace

StatusOr<std::unique_ptr<PeerMemory>> MapGpuPeerMemory(World& world, Device& device, const std::vector<int>& members,
                                                       int64_t bytes, const char* cargo) {
  if (!MayUsePeerLinks(world, device, members)) return nullptr;
  auto memory = std::make_unique<GpuPeerMemory>(world, device, members, bytes);
  Status status = world.Agree(memory->Reserve());
  if (status.ok()) status = memory->Wake();
  if (status.ok()) status = memory->TryLinks();
  if (status.ok()) return memory;
  if (absl::IsResourceExhausted(status)) return status;
  LogWarning("the GPUs cannot use each other's memory (", status.message(), "), so ", cargo, " go through NCCL");
  return nullptr;
}

}  // namespace moiety
