// The communicator for small collectives among the GPUs of one host, which write into each other's memory (see
// peer_kernel.h). It passes larger ones on to another communicator.
#include <algorithm>
#include <set>

#include "core/log.h"
#include "core/wire.h"
#include "parallel/cuda/communicators.h"
#include "parallel/cuda/peer_kernel.h"
#include "parallel/cuda/peer_links.h"

namespace moiety {
namespace {

Status CudaStatus(cudaError_t result) {
  if (result == cudaSuccess) return OkStatus();
  cudaGetLastError();  // Clears the error, since the engine can run on without peer memory.
  return absl::UnavailableError(cudaGetErrorString(result));
}

class PeerCommunicator final : public Communicator {
 public:
  PeerCommunicator(World& world, Device& device, std::unique_ptr<Communicator> large, const PeerRound& peers)
      : world_(world), device_(device), large_(std::move(large)), peers_(peers) {}

  int rank() const override { return peers_.rank; }
  int size() const override { return peers_.ranks; }
  bool UsesPeerMemory(int64_t bytes) const override { return bytes > 0 && bytes <= kPeerMessageBytes; }

  // In one round every rank sends all its values to every other. From kLeastBytesToSplit on it is faster to have each
  // rank sum one slice, and then gather the slices. Both ways give the same bits.
  void Sum(View values) override {
    constexpr int64_t kLeastBytesToSplit = 512 << 10;
    if (values.bytes() > kLeastBytesToSplit && values.elements() % size() == 0) {
      const View slices = values.Shaped(size(), values.elements() / size());
      const View mine = slices.Rows(rank(), 1);
      if (RunSum(slices, mine.bytes(), mine)) return AllGather({&slices, 1});
    }
    if (!RunSum(values, 0, values)) large_->Sum(values);
  }

  void AllGather(std::span<const View> all) override {
    std::vector<PeerSegment> segments;
    for (const View& view : all) {
      const int64_t slice = view.bytes() / size();
      segments.push_back({view.as<char>() + rank() * slice, 0, view.as<char>(), slice});
    }
    if (!Run(segments, PeerResult::kSlices)) large_->AllGather(all);
  }

  void Exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    large_->Exchange(sends, receives);
  }
  void StartExchange(std::span<const Message> sends, std::span<const Message> receives) override {
    large_->StartExchange(sends, receives);
  }
  void FinishExchange() override { large_->FinishExchange(); }

 private:
  bool RunSum(View terms, int64_t step, View out) {
    const PeerSegment segment{terms.as<char>(), step, out.as<char>(), out.bytes()};
    return Run({&segment, 1}, out.dtype == DType::kF32 ? PeerResult::kSumF32 : PeerResult::kSumBf16);
  }

  // Launches one round, or returns false if the message does not suit peer memory. That depends only on sizes, so every
  // rank makes the same choice.
  bool Run(std::span<const PeerSegment> segments, PeerResult result) {
    int64_t bytes = 0;
    for (const PeerSegment& segment : segments) {
      if (segment.bytes % 2 != 0) return false;
      bytes += RoundUp(segment.bytes, kPeerAlignment);
    }
    if (!UsesPeerMemory(bytes) || segments.size() > kMostPeerSegments) return false;
    PeerRound round = peers_;
    round.result = result;
    round.segment_count = static_cast<int>(segments.size());
    std::ranges::copy(segments, round.segments);
    if (const Status status = CudaStatus(LaunchPeerRound(round, device_)); !status.ok()) {
      world_.Abort(absl::StrCat("rank ", world_.rank(), " cannot launch a collective: ", status.message()));
    }
    return true;
  }

  World& world_;
  Device& device_;
  std::unique_ptr<Communicator> large_;
  PeerRound peers_;
};

// The memory is never freed: that is safe only once every peer has unmapped it, and it is needed until the job ends.
Status Share(int ranks, char*& memory, cudaIpcMemHandle_t& handle) {
  RETURN_IF_ERROR(CudaStatus(cudaMalloc(reinterpret_cast<void**>(&memory), PeerMemoryBytes(ranks))));
  RETURN_IF_ERROR(CudaStatus(cudaMemset(memory, 0, sizeof(PeerSignals))));
  RETURN_IF_ERROR(CudaStatus(cudaDeviceSynchronize()));
  return CudaStatus(cudaIpcGetMemHandle(&handle, memory));
}

Status MapPeers(World& world, Device& device, const std::vector<int>& members, PeerRound& peers) {
  cudaIpcMemHandle_t handle{};
  RETURN_IF_ERROR(world.Agree(Share(peers.ranks, peers.memory[peers.rank], handle)));
  const std::vector<std::string> handles = world.AllGather(wire::Encode(handle));
  Status status;
  for (int peer = 0; peer < peers.ranks && status.ok(); ++peer) {
    if (peer == peers.rank) continue;
    status = CudaStatus(cudaIpcOpenMemHandle(reinterpret_cast<void**>(&peers.memory[peer]),
                                             wire::Decode<cudaIpcMemHandle_t>(handles[members[peer]]),
                                             cudaIpcMemLazyEnablePeerAccess));
  }
  RETURN_IF_ERROR(world.Agree(status));
  return TryPeerLinks(world, device, peers.rank, std::span(peers.memory, peers.ranks));
}

}  // namespace

cudaError_t LaunchPeerRound(const PeerRound& round, const Device& device) {
  auto* const stream = static_cast<cudaStream_t>(device.stream());
#ifdef MOIETY_HAS_SM90
  if (!device.runs_portable_kernels()) return cuda::sm90::LaunchPeerKernel(round, stream);
#endif
  return cuda::portable::LaunchPeerKernel(round, stream);
}

std::unique_ptr<Communicator> AddPeerMemory(std::unique_ptr<Communicator> large, World& world, Device& device,
                                            const std::vector<int>& members) {
  const auto on_this_host = [&world](int rank) {
    return world.host_leaders()[rank] == world.host_leaders()[world.rank()];
  };
  const bool local = large->size() <= kMostPeers && std::ranges::all_of(members, on_this_host);
  if (std::ranges::count(world.AllGather(local ? "local" : ""), "local") < world.size()) return large;
  if (!MayUsePeerLinks(world, device, members)) return large;

  // The kernel gives up later than the waits on the CPU do, because their messages say more.
  const auto deadline = static_cast<uint64_t>(std::min(3 * world.timeout_seconds(), 1e9) * 1e9);
  // A thread block that waits for a peer occupies a multiprocessor, which kernels that need a whole one then cannot
  // use. When ranks share a GPU, those may be the very kernels that it is waiting for, so each rank uses one block
  // only.
  const std::vector<std::string> gpus = world.AllGather(device.id());
  const bool shared = std::set(gpus.begin(), gpus.end()).size() < gpus.size();
  PeerRound peers{.rank = large->rank(),
                  .ranks = large->size(),
                  .blocks = shared ? 1 : kMostPeerBlocks,
                  .deadline_nanoseconds = deadline};
  if (const Status status = MapPeers(world, device, members, peers); !status.ok()) {
    LogWarning("the GPUs cannot use each other's memory (", status.message(), "), so small collectives use NCCL too");
    return large;
  }
  return std::make_unique<PeerCommunicator>(world, device, std::move(large), peers);
}

}  // namespace moiety
