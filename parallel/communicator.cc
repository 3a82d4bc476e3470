#include "parallel/communicator.h"

#include <algorithm>
#include <vector>

#ifdef MOIETY_HAS_CUDA
#include "parallel/cuda/communicators.h"
#endif

namespace moiety {
namespace {

// The communicator of a rank that has no peers.
class LoneCommunicator final : public Communicator {
 public:
  explicit LoneCommunicator(Device& device) : device_(device) {}

  int rank() const override { return 0; }
  int size() const override { return 1; }
  void Sum(View /*values*/) override {}
  void AllGather(std::span<const View> /*all*/) override {}
  void Exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    for (size_t i = 0; i < sends.size(); ++i) device_.Copy(sends[i].data, receives[i].data);
  }

 private:
  Device& device_;
};

// Makes sums deterministic. MPI and NCCL choose the order of a sum's terms by the size of the tensor, so a token's
// result would depend on its batch. This wrapper gathers every rank's terms, a block at a time, and adds them in rank
// order.
class OrderedCommunicator final : public Communicator {
 public:
  static constexpr int64_t kBlockBytes = 4 << 20;  // From each rank.

  OrderedCommunicator(std::unique_ptr<Communicator> inner, Backend& backend, Buffer terms)
      : inner_(std::move(inner)), backend_(backend), terms_(std::move(terms)) {}

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }
  void AllGather(std::span<const View> all) override { inner_->AllGather(all); }
  void Exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    inner_->Exchange(sends, receives);
  }
  void StartExchange(std::span<const Message> sends, std::span<const Message> receives) override {
    inner_->StartExchange(sends, receives);
  }
  void FinishExchange() override { inner_->FinishExchange(); }

  void Sum(View values) override {
    const int64_t most = kBlockBytes / SizeOf(values.dtype);
    for (int64_t offset = 0; offset < values.elements(); offset += most) {
      const int64_t count = std::min(most, values.elements() - offset);
      const View block = values.Shaped(1, values.elements()).Cols(offset, count).Shaped(1, count);
      const View terms = View::Dense(terms_.get(), values.dtype, size(), count);
      backend_.device().Copy(block, terms.Rows(rank(), 1));
      inner_->AllGather({&terms, 1});
      backend_.SumSlices(terms, block);
    }
  }

 private:
  std::unique_ptr<Communicator> inner_;
  Backend& backend_;
  Buffer terms_;
};

StatusOr<std::unique_ptr<Communicator>> Connect(World& world, [[maybe_unused]] Device& device,
                                                const std::vector<int>& members) {
#ifdef MOIETY_HAS_CUDA
  if (device.is_gpu()) return MakeNcclCommunicator(world, device, members);
#endif
  return world.ConnectCpus(members);
}

}  // namespace

StatusOr<std::unique_ptr<Communicator>> MakeCommunicator(World& world, Backend& backend, int color,
                                                         const CommunicatorOptions& options) {
  const std::vector<std::string> colors = world.AllGather(std::to_string(color));
  std::vector<int> members;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (colors[rank] == colors[world.rank()]) members.push_back(rank);
  }
  if (members.size() == 1) return std::make_unique<LoneCommunicator>(backend.device());
  ASSIGN_OR_RETURN(std::unique_ptr<Communicator> connected, Connect(world, backend.device(), members));
  if (options.ordered) {
    StatusOr<Buffer> terms =
        backend.device().Allocate(OrderedCommunicator::kBlockBytes * connected->size(), MemoryTag::kScratch);
    RETURN_IF_ERROR(world.Agree(terms.status()));
    connected = std::make_unique<OrderedCommunicator>(std::move(connected), backend, *std::move(terms));
  }
#ifdef MOIETY_HAS_CUDA
  if (backend.device().is_gpu() && options.peer_memory)
    return AddPeerMemory(std::move(connected), world, backend.device(), members);
#endif
  return connected;
}

}  // namespace moiety
