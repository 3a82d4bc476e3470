// The communicator for tensors in GPU memory. It queues NCCL calls on the device's own stream.
#include <nccl.h>

#include <algorithm>

#include "core/wire.h"
#include "parallel/cuda/communicators.h"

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
      : world_(world), stream_(static_cast<cudaStream_t>(device.stream())), comm_(comm), rank_(rank), size_(size) {}
  ~NcclCommunicator() override { ncclCommDestroy(comm_); }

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

  void ReduceScatter(View all, View out) override {
    if (out.elements() == 0) return;
    Check(ncclReduceScatter(all.data, out.data, out.elements(), SumType(out), ncclSum, comm_, stream_));
  }

  void Exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    Check(ncclGroupStart());
    for (const auto& [peer, data] : sends) {
      if (data.bytes() > 0) Check(ncclSend(data.data, data.bytes(), ncclUint8, peer, comm_, stream_));
    }
    for (const auto& [peer, data] : receives) {
      if (data.bytes() > 0) Check(ncclRecv(data.data, data.bytes(), ncclUint8, peer, comm_, stream_));
    }
    Check(ncclGroupEnd());
  }

 private:
  void Check(ncclResult_t result) {
    if (result != ncclSuccess) world_.Abort(absl::StrCat("rank ", world_.rank(), ": ", NcclStatus(result).message()));
  }

  World& world_;
  cudaStream_t stream_;
  ncclComm_t comm_;
  int rank_;
  int size_;
};

}  // namespace

StatusOr<std::unique_ptr<Communicator>> MakeNcclCommunicator(World& world, Device& device,
                                                             const std::vector<int>& members) {
  const auto rank = static_cast<int>(std::ranges::find(members, world.rank()) - members.begin());
  const auto size = static_cast<int>(members.size());
  ncclUniqueId id{};
  RETURN_IF_ERROR(world.Agree(rank == 0 ? NcclStatus(ncclGetUniqueId(&id)) : OkStatus()));
  id = wire::Decode<ncclUniqueId>(world.AllGather(wire::Encode(id))[members.front()]);
  ncclComm_t comm = nullptr;
  // If one rank fails here, its peers may never return from the call, so World::Agree cannot be used.
  if (const Status status = NcclStatus(ncclCommInitRank(&comm, size, id, rank)); !status.ok()) {
    world.Abort(absl::StrCat("rank ", world.rank(), " cannot connect its GPU: ", status.message()));
  }
  return std::make_unique<NcclCommunicator>(world, device, comm, rank, size);
}

}  // namespace moiety
