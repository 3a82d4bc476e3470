// The communicator for tensors in GPU memory. It queues NCCL calls on the device's own stream.
#include <nccl.h>

#include <algorithm>

#include "core/wire.h"
#include "parallel/cuda/communicators.h"
#include "parallel/wait.h"

namespace moiety {
namespace {

Status NcclStatus(ncclResult_t result) {
  if (result == ncclSuccess) return OkStatus();
  return absl::InternalError(absl::StrCat("NCCL: ", ncclGetErrorString(result), ": ", ncclGetLastError(nullptr)));
}

ncclDataType_t SumType(const View& view) {
  MOIETY_CHECK(view.dense() && (view.dtype == DType::kF32 || view.dtype == DType::kBF16));
  return view.dtype == DType::kF32 ? ncclFloat32 : ncclBfloat16;
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(World& world, Device& device, ncclComm_t comm, int rank, int size)
      : world_(world), stream_(static_cast<cudaStream_t>(device.stream())), comm_(comm), rank_(rank), size_(size) {
    // After a network error NCCL's kernels wait for ever, and only this call tells why.
    error_poll_ = TickEvery(std::min(1.0, world.timeout_seconds() / 10), [this] {
      ncclResult_t error = ncclSuccess;
      Check(ncclCommGetAsyncError(comm_, &error));
      if (error != ncclInProgress) Check(error);
    });
  }
  ~NcclCommunicator() override {
    error_poll_ = {};
    ncclCommDestroy(comm_);
    if (side_stream_ == nullptr) return;
    cudaEventDestroy(reached_);
    cudaStreamDestroy(side_stream_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void Sum(View values) override {
    if (values.elements() == 0) return;
    Check(ncclAllReduce(values.data, values.data, values.elements(), SumType(values), ncclSum, comm_, stream_));
  }

  void AllGather(std::span<const View> all) override {
    Check(ncclGroupStart());
    for (const View& view : all) {
      const int64_t slice = view.bytes() / size_;
      if (slice > 0) Check(ncclAllGather(view.as<char>() + slice * rank_, view.data, slice, ncclUint8, comm_, stream_));
    }
    Check(ncclGroupEnd());
  }

  void Exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    ExchangeOn(stream_, sends, receives);
  }

  void StartExchange(std::span<const Message> sends, std::span<const Message> receives) override {
    if (side_stream_ == nullptr) {
      int highest = 0;
      Check(cudaDeviceGetStreamPriorityRange(nullptr, &highest));
      Check(cudaStreamCreateWithPriority(&side_stream_, cudaStreamNonBlocking, highest));
      Check(cudaEventCreateWithFlags(&reached_, cudaEventDisableTiming));
    }
    Follow(side_stream_, stream_);
    ExchangeOn(side_stream_, sends, receives);
  }

  void FinishExchange() override { Follow(stream_, side_stream_); }

 private:
  void ExchangeOn(cudaStream_t stream, std::span<const Message> sends, std::span<const Message> receives) {
    Check(ncclGroupStart());
    for (const auto& [peer, data] : sends) {
      if (data.bytes() > 0) Check(ncclSend(data.data, data.bytes(), ncclUint8, peer, comm_, stream));
    }
    for (const auto& [peer, data] : receives) {
      if (data.bytes() > 0) Check(ncclRecv(data.data, data.bytes(), ncclUint8, peer, comm_, stream));
    }
    Check(ncclGroupEnd());
  }

  // Makes `follower` wait for the work that is queued on `leader` so far.
  void Follow(cudaStream_t follower, cudaStream_t leader) {
    Check(cudaEventRecord(reached_, leader));
    Check(cudaStreamWaitEvent(follower, reached_));
  }

  void Check(cudaError_t result) {
    if (result != cudaSuccess)
      world_.Abort(absl::StrCat("the device of rank ", world_.rank(), " failed: ", cudaGetErrorString(result)));
  }
  void Check(ncclResult_t result) {
    if (result != ncclSuccess) world_.Abort(absl::StrCat("rank ", world_.rank(), ": ", NcclStatus(result).message()));
  }

  World& world_;
  cudaStream_t stream_;
  cudaStream_t side_stream_ = nullptr;  // For StartExchange.
  cudaEvent_t reached_ = nullptr;
  ncclComm_t comm_;
  int rank_;
  int size_;
  std::jthread error_poll_;
};

}  // namespace

StatusOr<std::unique_ptr<Communicator>> MakeNcclCommunicator(World& world, Device& device,
                                                             const std::vector<int>& members) {
  const auto rank = static_cast<int>(std::ranges::find(members, world.rank()) - members.begin());
  const auto size = static_cast<int>(members.size());
  ncclUniqueId id{};
  RETURN_IF_ERROR(world.Agree(rank == 0 ? NcclStatus(ncclGetUniqueId(&id)) : OkStatus()));
  id = wire::Decode<ncclUniqueId>(world.AllGather(wire::Encode(id))[members.front()]);
  const StatusOr<Buffer> trial = device.Allocate(sizeof(float), MemoryTag::kScratch);
  RETURN_IF_ERROR(world.Agree(trial.status()));

  Watchdog watchdog(
      world, 2 * world.timeout_seconds(),
      absl::StrCat("NCCL did not connect rank ", world.rank(), " in twice --rank-timeout; if the hosts have ",
                   "several network interfaces, name the one that joins them, as in ",
                   "NCCL_SOCKET_IFNAME=eth0. NCCL_DEBUG=INFO shows what it tries"));
  const Watchdog::Scope watched(watchdog);
  ncclComm_t comm = nullptr;
  // If one rank fails here, its peers may never return from their calls, so World::Agree cannot be used.
  const auto fail = [&world](const Status& status) {
    world.Abort(absl::StrCat("rank ", world.rank(), " cannot connect its GPU: ", status.message()));
  };
  if (const Status status = NcclStatus(ncclCommInitRank(&comm, size, id, rank)); !status.ok()) fail(status);
  auto communicator = std::make_unique<NcclCommunicator>(world, device, comm, rank, size);
  // NCCL opens its links at their first use, which would otherwise come only after the model has loaded.
  communicator->Sum(View::Dense(trial->get(), DType::kF32, 1, 1));
  if (const Status status = device.Synchronize(); !status.ok()) fail(status);
  return communicator;
}

}  // namespace moiety
