// World over MPI. Messages are sent point to point and polled for, because MPI's blocking calls spin and have no
// deadline.
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <utility>

#include "core/log.h"
#include "parallel/communicator.h"
#include "parallel/mpi_transport.h"
#include "parallel/network.h"
#include "parallel/wait.h"

namespace moiety {
namespace {

constexpr int kBroadcastTag = 1;
constexpr int kGatherTag = 2;
constexpr int kDirectTag = 3;  // Send and Receive.

int NumberFromEnvironment(const char* name) {
  const char* text = std::getenv(name);
  return text == nullptr ? 0 : static_cast<int>(std::strtol(text, nullptr, 10));
}

bool StartedByLauncher() {
  return std::ranges::any_of(std::array{"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

// Refuses a job of one rank when the launcher started several tasks, since each of them would run the whole job alone.
Status CheckNotAlone() {
  if (std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr) return OkStatus();
  const int tasks = std::max(NumberFromEnvironment("PMI_SIZE"), NumberFromEnvironment("SLURM_STEP_NUM_TASKS"));
  if (tasks <= 1) return OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the launcher started ", tasks,
                   " tasks, but MPI cannot connect them; use `srun --mpi=pmix` or Open MPI's `mpirun`"));
}

void AbortIfOverdue(double waited, World& world, const std::string& awaited) {
  if (waited <= kTimeoutsForLivingPeer * world.timeout_seconds()) return;
  world.Abort(absl::StrCat("rank ", world.rank(), " has waited for ", awaited, " for ", kTimeoutsForLivingPeer,
                           " times --rank-timeout"));
}

MPI_Request StartSend(const std::string& message, int to, int tag) {
  MOIETY_CHECK(message.size() <= INT32_MAX, "a control message of ", message.size(), " bytes");
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Isend(message.data(), static_cast<int>(message.size()), MPI_BYTE, to, tag, MPI_COMM_WORLD, &request);
  return request;
}

class MpiWorld final : public World {
 public:
  explicit MpiWorld(double timeout_seconds) : timeout_seconds_(timeout_seconds) {}

  ~MpiWorld() override {
    if (!uses_mpi_) return;
    // A barrier, so that no rank stops its heartbeat while another still listens for it.
    MpiWorld::GatherOnRankZero("", /*has_deadline=*/false);
    std::string all_here;
    MpiWorld::Broadcast(all_here);
    heartbeat_.reset();
    MPI_Finalize();
  }

  Status Join() {
    int thread_support = MPI_THREAD_MULTIPLE;
    if (uses_mpi_) {
      SetNetworkDefaults();
      MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &thread_support);
      MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
      MPI_Comm_size(MPI_COMM_WORLD, &size_);
    }
    SetLogRank(rank_);
    if (size_ == 1) return CheckNotAlone();
    if (thread_support < MPI_THREAD_MULTIPLE)
      return absl::FailedPreconditionError("this MPI lacks MPI_THREAD_MULTIPLE");

    Connect();
    if (const std::string warning = LockedMemoryWarning(*this); !warning.empty()) LogWarning(warning);
    return OkStatus();
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  const std::vector<int>& host_leaders() const override { return host_leaders_; }
  double timeout_seconds() const override { return timeout_seconds_; }

  void Broadcast(std::string& message) override {
    if (rank_ != 0) {
      message = AwaitMessage(0, kBroadcastTag, /*has_deadline=*/false).bytes;
    } else if (size_ > 1) {
      std::vector<MPI_Request> requests;
      for (int to = 1; to < size_; ++to) requests.push_back(StartSend(message, to, kBroadcastTag));
      AwaitRequests(requests, *this, /*has_deadline=*/true);
    }
  }

  void Send(int to, const std::string& message) override {
    MOIETY_CHECK(to != rank_ && to >= 0 && to < size_, "rank ", rank_, " cannot send to rank ", to);
    MPI_Request request = StartSend(message, to, kDirectTag);
    AwaitRequests({&request, 1}, *this, /*has_deadline=*/false);
  }

  RankMessage Receive() override {
    MOIETY_CHECK(size_ > 1, "a lone rank has nobody to receive from");
    return AwaitMessage(MPI_ANY_SOURCE, kDirectTag, /*has_deadline=*/false);
  }

  std::unique_ptr<Communicator> ConnectCpus(const std::vector<int>& members) override {
    return MakeMpiCommunicator(*this, members);
  }

 private:
  // Finds out which ranks share a host, and starts the heartbeat. These are the first messages between hosts, so they
  // are where a wrong network interface shows, as a hang that the heartbeat is not yet there to end.
  void Connect() {
    // Rank 0 gives up first, so that the user sees one message.
    Watchdog watchdog(
        *this, timeout_seconds_ * (rank_ == 0 ? 1 : 2),
        absl::StrCat(
            "rank ", rank_, " could not reach the other ranks within --rank-timeout; if the hosts have ",
            "several network interfaces, name the one that joins them, as in OMPI_MCA_btl_tcp_if_include=eth0"));
    const Watchdog::Scope watched(watchdog);
    const std::vector<std::string> host_names = AllGather(HostName());
    host_leaders_.clear();
    for (const std::string& name : host_names) {
      host_leaders_.push_back(static_cast<int>(std::ranges::find(host_names, name) - host_names.begin()));
    }
    heartbeat_ = std::make_unique<Heartbeat>(*this, host_names);
  }

  std::vector<std::string> GatherOnRankZero(const std::string& message, bool has_deadline) override {
    if (rank_ != 0) {
      MPI_Request request = StartSend(message, 0, kGatherTag);
      AwaitRequests({&request, 1}, *this, has_deadline);
      return {};
    }
    std::vector<std::string> messages = {message};
    for (int from = 1; from < size_; ++from) messages.push_back(AwaitMessage(from, kGatherTag, has_deadline).bytes);
    return messages;
  }

  void EndOtherRanks() override {
    if (size_ > 1) MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  }

  RankMessage AwaitMessage(int from, int tag, bool has_deadline) {
    MPI_Message handle = MPI_MESSAGE_NULL;
    MPI_Status status;
    int found = 0;
    for (Backoff backoff; MPI_Improbe(from, tag, MPI_COMM_WORLD, &found, &handle, &status), found == 0;) {
      const double waited = backoff.Pause();
      if (has_deadline) AbortIfOverdue(waited, *this, absl::StrCat("rank ", from));
    }
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    std::string message(bytes, '\0');
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Imrecv(message.data(), bytes, MPI_BYTE, &handle, &request);
    AwaitRequests({&request, 1}, *this, /*has_deadline=*/true);
    return {status.MPI_SOURCE, std::move(message)};
  }

  const double timeout_seconds_;
  const bool uses_mpi_ = StartedByLauncher();  // A process that no launcher started never initialises MPI.
  int rank_ = 0;
  int size_ = 1;
  std::vector<int> host_leaders_ = {0};
  std::unique_ptr<Heartbeat> heartbeat_;
};

}  // namespace

void AwaitRequests(std::span<MPI_Request> requests, World& world, bool has_deadline) {
  // MPI moves a transfer along only inside its calls, by about one fragment each, so make several between pauses.
  constexpr int kTestsPerPause = 8;
  for (Backoff backoff;;) {
    for (int test = 0; test < kTestsPerPause; ++test) {
      int done = 0;
      MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
      if (done != 0) return;
    }
    const double waited = backoff.Pause();
    if (has_deadline) AbortIfOverdue(waited, world, "its peers");
  }
}

StatusOr<std::unique_ptr<World>> World::Start(double rank_timeout_seconds) {
  if (!(rank_timeout_seconds > 0)) return Invalid("--rank-timeout must be positive");
  auto world = std::make_unique<MpiWorld>(rank_timeout_seconds);
  RETURN_IF_ERROR(world->Join());
  return world;
}

}  // namespace moiety
