// The communicator for small collectives among the GPUs of one host, which write into each other's memory (see
// peer_kernel.h). It passes larger ones on to another communicator.
#include <algorithm>
#include <set>

#include "kernels/cuda/virtual_memory.h"
#include "parallel/cuda/communicators.h"
#include "parallel/cuda/peer_kernel.h"

namespace moiety {
namespace {

class PeerCommunicator final : public Communicator {
 public:
  PeerCommunicator(World& world, Device& device, std::unique_ptr<Communicator> large,
                   std::unique_ptr<PeerMemory> memory, int blocks)
      : world_(world),
        device_(device),
        large_(std::move(large)),
        memory_(std::move(memory)),
        peers_{.rank = large_->rank(),
               .ranks = large_->size(),
               .blocks = blocks,
               .deadline_nanoseconds = PeerDeadline(world.timeout_seconds())} {
    for (int member = 0; member < peers_.ranks; ++member) peers_.memory[member] = memory_->data(member);
  }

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
    const Status status = cuda::CudaStatus(LaunchPeerRound(round, device_), "launching a collective");
    if (!status.ok()) world_.Abort(absl::StrCat("the device of rank ", world_.rank(), " failed: ", status.message()));
    return true;
  }

  World& world_;
  Device& device_;
  std::unique_ptr<Communicator> large_;
  std::unique_ptr<PeerMemory> memory_;
  PeerRound peers_;
};

}  // namespace

cudaError_t LaunchPeerRound(const PeerRound& round, const Device& device) {
  auto* const stream = static_cast<cudaStream_t>(device.stream());
#ifdef MOIETY_HAS_SM90
  if (!device.runs_portable_kernels()) return cuda::sm90::LaunchPeerKernel(round, stream);
#endif
  return cuda::portable::LaunchPeerKernel(round, stream);
}

StatusOr<std::unique_ptr<Communicator>> AddPeerMemory(std::unique_ptr<Communicator> large, World& world, Device& device,
                                                      const std::vector<int>& members) {
  const auto on_this_host = [&world](int rank) {
    return world.host_leaders()[rank] == world.host_leaders()[world.rank()];
  };
  const bool local = large->size() <= kMostPeers && std::ranges::all_of(members, on_this_host);
  if (std::ranges::count(world.AllGather(local ? "local" : ""), "local") < world.size()) return large;
  ASSIGN_OR_RETURN(std::unique_ptr<PeerMemory> memory,
                   MapGpuPeerMemory(world, device, members, PeerMemoryBytes(large->size()), "small collectives"));
  if (!memory) return large;

  // A thread block that waits for a peer occupies a multiprocessor, which kernels that need a whole one then cannot
  // use. When ranks share a GPU, those may be the very kernels that it is waiting for, so each rank uses one block
  // only.
  const std::vector<std::string> gpus = world.AllGather(device.id());
  const bool shared = std::set(gpus.begin(), gpus.end()).size() < gpus.size();
  return std::make_unique<PeerCommunicator>(world, device, std::move(large), std::move(memory),
                                            shared ? 1 : kMostPeerBlocks);
}

}  // namespace moiety
