#include "parallel/world.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>
#include <tuple>

#include "core/log.h"
#include "core/wire.h"
#include "parallel/transport.h"
#include "parallel/wait.h"

namespace moiety {
namespace {

constexpr int kBroadcastTag = 1;
constexpr int kGatherTag = 2;
// A peer that still has a heartbeat may be slow rather than stuck, so it gets this many rank timeouts.
constexpr int kPatience = 10;

struct Verdict {
  absl::StatusCode code = absl::StatusCode::kOk;
  std::string message;

  static auto Fields(auto& self) { return std::tie(self.code, self.message); }
};

int NumberFromEnvironment(const char* name) {
  const char* text = std::getenv(name);
  return text == nullptr ? 0 : static_cast<int>(std::strtol(text, nullptr, 10));
}

bool StartedByLauncher() {
  return std::ranges::any_of(std::array{"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

// Tasks that MPI cannot connect would each run the whole job alone.
Status CheckNotAlone(int size) {
  if (size > 1 || std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr) return OkStatus();
  const int tasks = std::max(NumberFromEnvironment("PMI_SIZE"), NumberFromEnvironment("SLURM_STEP_NUM_TASKS"));
  if (tasks <= 1) return OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the launcher started ", tasks,
                   " tasks, but MPI cannot connect them; use `srun --mpi=pmix` or Open MPI's `mpirun`"));
}

void CheckPatience(double waited, World& world, const std::string& awaited) {
  if (waited <= kPatience * world.timeout_seconds()) return;
  world.Abort(
      absl::StrCat("rank ", world.rank(), " has waited for ", awaited, " for ", kPatience, " times --rank-timeout"));
}

std::string Receive(int from, int tag, World& world, bool bounded) {
  MPI_Message handle = MPI_MESSAGE_NULL;
  MPI_Status status;
  int found = 0;
  for (Backoff backoff; MPI_Improbe(from, tag, MPI_COMM_WORLD, &found, &handle, &status), found == 0;) {
    const double waited = backoff.Pause();
    if (bounded) CheckPatience(waited, world, absl::StrCat("rank ", from));
  }
  int bytes = 0;
  MPI_Get_count(&status, MPI_BYTE, &bytes);
  std::string message(bytes, '\0');
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Imrecv(message.data(), bytes, MPI_BYTE, &handle, &request);
  AwaitRequests({&request, 1}, world, /*bounded=*/true);
  return message;
}

MPI_Request Send(const std::string& message, int to, int tag) {
  MOIETY_CHECK(message.size() <= INT32_MAX, "a control message of ", message.size(), " bytes");
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Isend(message.data(), static_cast<int>(message.size()), MPI_BYTE, to, tag, MPI_COMM_WORLD, &request);
  return request;
}

std::vector<std::string> GatherAtRoot(const std::string& message, World& world, bool bounded) {
  if (world.rank() != 0) {
    MPI_Request request = Send(message, 0, kGatherTag);
    AwaitRequests({&request, 1}, world, bounded);
    return {};
  }
  std::vector<std::string> messages = {message};
  for (int rank = 1; rank < world.size(); ++rank) messages.push_back(Receive(rank, kGatherTag, world, bounded));
  return messages;
}

}  // namespace

void AwaitRequests(std::span<MPI_Request> requests, World& world, bool bounded) {
  // One test moves a transfer along by only a fragment or so, so several come between pauses.
  constexpr int kTestsPerPause = 8;
  for (Backoff backoff;;) {
    for (int test = 0; test < kTestsPerPause; ++test) {
      int done = 0;
      MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
      if (done != 0) return;
    }
    const double waited = backoff.Pause();
    if (bounded) CheckPatience(waited, world, "its peers");
  }
}

StatusOr<std::unique_ptr<World>> World::Start(double rank_timeout_seconds) {
  if (!(rank_timeout_seconds > 0)) return Invalid("--rank-timeout must be positive");
  auto state = std::make_unique<WorldState>();
  state->timeout_seconds = rank_timeout_seconds;
  state->uses_mpi = StartedByLauncher();
  int thread_support = MPI_THREAD_MULTIPLE;
  if (state->uses_mpi) {
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &thread_support);
    MPI_Comm_rank(MPI_COMM_WORLD, &state->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &state->size);
  }
  SetLogRank(state->rank);
  std::unique_ptr<World> world(new World(std::move(state)));
  RETURN_IF_ERROR(CheckNotAlone(world->size()));
  if (world->size() == 1) return world;
  if (thread_support < MPI_THREAD_MULTIPLE) return absl::FailedPreconditionError("this MPI lacks MPI_THREAD_MULTIPLE");

  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  WorldState& ready = world->state();
  ready.host_names = world->AllGather(host.data());
  ready.host_leaders.clear();
  for (const std::string& name : ready.host_names) {
    ready.host_leaders.push_back(
        static_cast<int>(std::ranges::find(ready.host_names, name) - ready.host_names.begin()));
  }
  ready.heartbeat = std::make_unique<Heartbeat>(*world);
  return world;
}

World::World(std::unique_ptr<WorldState> state) : state_(std::move(state)) {}

World::~World() {
  if (!state_->uses_mpi) return;
  AllGather("");  // No heart stops while a peer still listens for it.
  state_->heartbeat.reset();
  MPI_Finalize();
}

int World::rank() const { return state_->rank; }
int World::size() const { return state_->size; }
const std::vector<int>& World::host_leaders() const { return state_->host_leaders; }
double World::timeout_seconds() const { return state_->timeout_seconds; }

int World::host_rank() const {
  return static_cast<int>(std::count(host_leaders().begin(), host_leaders().begin() + rank(), host_leaders()[rank()]));
}

int World::host_size() const { return static_cast<int>(std::ranges::count(host_leaders(), host_leaders()[rank()])); }

void World::Broadcast(std::string& message) {
  if (rank() != 0) {
    message = Receive(0, kBroadcastTag, *this, /*bounded=*/false);
  } else if (size() > 1) {
    std::vector<MPI_Request> requests;
    for (int to = 1; to < size(); ++to) requests.push_back(Send(message, to, kBroadcastTag));
    AwaitRequests(requests, *this, /*bounded=*/true);
  }
}

std::vector<std::string> World::Gather(const std::string& message) {
  return GatherAtRoot(message, *this, /*bounded=*/true);
}

// Unbounded, since ranks may take very different times to load. The heartbeat still covers it.
std::vector<std::string> World::AllGather(const std::string& message) {
  std::string all = wire::Encode(GatherAtRoot(message, *this, /*bounded=*/false));
  Broadcast(all);
  return wire::Decode<std::vector<std::string>>(all);
}

Status World::Agree(const Status& mine) {
  const std::vector<std::string> all = AllGather(wire::Encode(Verdict{mine.code(), std::string(mine.message())}));
  for (size_t rank = 0; rank < all.size(); ++rank) {
    const auto verdict = wire::Decode<Verdict>(all[rank]);
    if (verdict.code == absl::StatusCode::kOk) continue;
    const Status error(verdict.code, verdict.message);
    return std::ranges::count(all, all[rank]) == size() ? error : WithContext(error, absl::StrCat("rank ", rank));
  }
  return OkStatus();
}

void World::Abort(const std::string& cause) {
  LogError(cause);
  if (size() > 1) MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace moiety
