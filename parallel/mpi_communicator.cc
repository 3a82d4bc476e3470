// The communicator for tensors in host memory, over MPI. Every call has finished its work when it returns.
#include <climits>

#include "parallel/communicator.h"
#include "parallel/mpi_transport.h"

namespace moiety {
namespace {

int Count(int64_t count) {
  MOIETY_CHECK(count <= INT_MAX, "a message of ", count, " elements");
  return static_cast<int>(count);
}

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(World& world, int color) : world_(world) {
    MPI_Comm_split(MPI_COMM_WORLD, color, world.rank(), &comm_);
    MPI_Comm_rank(comm_, &rank_);
    MPI_Comm_size(comm_, &size_);
  }
  ~MpiCommunicator() override { MPI_Comm_free(&comm_); }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void Sum(View values) override {
    if (values.elements() == 0) return;
    MOIETY_CHECK(values.dtype == DType::kF32 && values.dense());
    MPI_Iallreduce(MPI_IN_PLACE, values.data, Count(values.elements()), MPI_FLOAT, MPI_SUM, comm_, NewRequest());
    Finish();
  }

  void AllGather(std::span<const View> all) override {
    for (const View& view : all) {
      if (view.elements() == 0) continue;
      MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, view.data, Count(view.bytes() / size_), MPI_BYTE, comm_, NewRequest());
    }
    Finish();
  }

  void Exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    for (const auto& [peer, data] : receives)
      MPI_Irecv(data.data, Count(data.bytes()), MPI_BYTE, peer, 0, comm_, NewRequest());
    for (const auto& [peer, data] : sends)
      MPI_Isend(data.data, Count(data.bytes()), MPI_BYTE, peer, 0, comm_, NewRequest());
    Finish();
  }

 private:
  MPI_Request* NewRequest() { return &requests_.emplace_back(MPI_REQUEST_NULL); }

  void Finish() {
    AwaitRequests(requests_, world_, /*has_deadline=*/true);
    requests_.clear();
  }

  World& world_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  std::vector<MPI_Request> requests_;
};

}  // namespace

std::unique_ptr<Communicator> MakeMpiCommunicator(World& world, const std::vector<int>& members) {
  return std::make_unique<MpiCommunicator>(world, members.front());
}

}  // namespace moiety
