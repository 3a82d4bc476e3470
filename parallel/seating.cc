#include "parallel/seating.h"

#include <sched.h>

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>
#include <map>

#include "core/files.h"
#include "core/log.h"
#include "core/wire.h"
#include "parallel/world.h"

namespace moiety {
namespace {

constexpr int kMostCores = Cores().size();
// A rank steps, stages pushes and serves calls at once. Far cores are better than fewer than this.
constexpr size_t kEnoughCores = 4;

using CpuMask = std::array<cpu_set_t, kMostCores / CPU_SETSIZE>;

// The rank's ordinal for a GPU, or -1.
int OrdinalOf(const Grant& grant, const std::string& id) {
  for (int gpu = 0; gpu < std::ssize(grant.gpus); ++gpu) {
    if (grant.gpus[gpu].id == id) return gpu;
  }
  return -1;
}

// Each rank in turn takes the least used GPU that it can reach, if need be by moving earlier ranks along.
void SpreadOverGpus(const std::vector<Grant>& grants, std::vector<Seat>& seats) {
  struct Move {
    int rank;
    int gpu;
    int after;  // The move that takes this rank's place, or -1 for the new rank.
  };
  std::map<std::string, int> users;
  for (int rank = 0; rank < std::ssize(grants); ++rank) {
    std::vector<Move> moves;
    std::vector<bool> asked(grants.size());
    const auto ask = [&](int mover, int after) {
      asked[mover] = true;
      for (int gpu = 0; gpu < std::ssize(grants[mover].gpus); ++gpu) moves.push_back({mover, gpu, after});
    };
    const auto target = [&](int move) { return grants[moves[move].rank].gpus[moves[move].gpu].id; };
    ask(rank, -1);
    if (moves.empty()) continue;
    int best = 0;
    for (int move = 0; move < std::ssize(moves); ++move) {
      if (users[target(move)] < users[target(best)]) best = move;
      for (int other = 0; other < rank; ++other) {
        const int gpu = seats[other].gpu;
        if (!asked[other] && gpu >= 0 && grants[other].gpus[gpu].id == target(move)) ask(other, move);
      }
    }
    ++users[target(best)];
    for (int move = best; move >= 0; move = moves[move].after) seats[moves[move].rank].gpu = moves[move].gpu;
  }
}

bool IsFar(const Grant& grant, int gpu) { return grant.near[gpu].any() && (grant.near[gpu] & grant.cores).none(); }

// The same GPUs stay in use, since the host's others may be a trainer's.
void TradeForNearGpus(const std::vector<Grant>& grants, std::vector<Seat>& seats) {
  for (bool traded = true; std::exchange(traded, false);) {
    for (size_t a = 0; a < seats.size(); ++a) {
      for (size_t b = a + 1; b < seats.size(); ++b) {
        if (seats[a].gpu < 0 || seats[b].gpu < 0) continue;
        const int for_a = OrdinalOf(grants[a], grants[b].gpus[seats[b].gpu].id);
        const int for_b = OrdinalOf(grants[b], grants[a].gpus[seats[a].gpu].id);
        if (for_a < 0 || for_b < 0) continue;
        const int far_now = IsFar(grants[a], seats[a].gpu) + IsFar(grants[b], seats[b].gpu);
        if (IsFar(grants[a], for_a) + IsFar(grants[b], for_b) >= far_now) continue;
        seats[a].gpu = for_a;
        seats[b].gpu = for_b;
        traded = true;
      }
    }
  }
}

// For ranks that were all given the same cores.
void MoveToNearCores(const std::vector<Grant>& grants, std::vector<Seat>& seats) {
  const Cores& granted = grants.front().cores;
  std::vector<Cores> wanted;
  wanted.reserve(seats.size());
  for (size_t rank = 0; rank < seats.size(); ++rank) {
    wanted.push_back(seats[rank].gpu < 0 ? Cores() : granted & grants[rank].near[seats[rank].gpu]);
  }
  const size_t enough = std::clamp<size_t>(granted.count() / seats.size(), 1, kEnoughCores);
  for (size_t rank = 0; rank < seats.size(); ++rank) {
    const size_t rivals = std::count(wanted.begin(), wanted.end(), wanted[rank]);
    if (wanted[rank].count() >= enough * rivals) seats[rank].cores = wanted[rank];
  }
}

// MPI, CUDA and the heartbeat have started threads by now. Later ones inherit the cores.
void PinThreads(const Cores& cores) {
  CpuMask mask = {};
  for (int core = 0; core < kMostCores; ++core) {
    if (cores[core]) CPU_SET_S(core, sizeof(mask), mask.data());
  }
  std::vector<int> threads = {0};
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task", ignored)) {
    if (int thread = 0; absl::SimpleAtoi(entry.path().filename().string(), &thread)) threads.push_back(thread);
  }
  for (const int thread : threads) {
    if (sched_setaffinity(thread, sizeof(mask), mask.data()) == 0 || errno == ESRCH) continue;
    LogError(ErrnoError("this rank stays on its cores, as it cannot move to " + CoresText(cores)).message());
    return;
  }
}

void LogSeats(const std::vector<int>& ranks, const std::vector<Grant>& grants, const std::vector<Seat>& seats) {
  std::vector<int> far;
  std::vector<int> cramped;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const int gpu = seats[i].gpu;
    if (gpu < 0) continue;
    LogInfo("rank ", ranks[i], " has GPU ", gpu, " (", grants[i].gpus[gpu].bus, ") and cores ",
            CoresText(seats[i].cores));
    if (IsFar(grants[i], gpu)) far.push_back(ranks[i]);
    if (seats[i].cores.count() < kEnoughCores && grants[i].near[gpu].count() >= kEnoughCores) {
      cramped.push_back(ranks[i]);
    }
  }
  constexpr const char* kAdvice = "; allot more cores, and pass --bind-to none to mpirun or --cpu-bind=none to srun";
  if (!far.empty()) LogWarning("no core near its GPU was given to rank ", absl::StrJoin(far, ", "), kAdvice);
  if (!cramped.empty()) {
    LogWarning("fewer than ", kEnoughCores, " cores were given to rank ", absl::StrJoin(cramped, ", "), kAdvice);
  }
}

}  // namespace

Cores ParseCores(const std::string& list) {
  Cores cores;
  const std::vector<std::string> runs = absl::StrSplit(list, ',');
  for (const std::string& run : runs) {
    const size_t dash = run.find('-');
    int first = 0;
    int last = 0;
    if (!absl::SimpleAtoi(run.substr(0, dash), &first) ||
        !absl::SimpleAtoi(dash == std::string::npos ? run : run.substr(dash + 1), &last)) {
      return {};
    }
    for (int core = first; core <= std::min(last, kMostCores - 1); ++core) cores[core] = true;
  }
  return cores;
}

std::string CoresText(const Cores& cores) {
  std::string text;
  for (int core = 0; core < kMostCores; ++core) {
    if (!cores[core]) continue;
    const int first = core;
    while (core + 1 < kMostCores && cores[core + 1]) ++core;
    absl::StrAppend(&text, text.empty() ? "" : ",", first);
    if (core > first) absl::StrAppend(&text, "-", core);
  }
  return text;
}

Cores AllowedCores() {
  CpuMask mask = {};
  sched_getaffinity(0, sizeof(mask), mask.data());
  Cores cores;
  for (int core = 0; core < kMostCores; ++core) cores[core] = CPU_ISSET_S(core, sizeof(mask), mask.data());
  return cores;
}

std::vector<Seat> PlanSeats(const std::vector<Grant>& grants) {
  std::vector<Seat> seats;
  seats.reserve(grants.size());
  for (const Grant& grant : grants) seats.push_back({.cores = grant.cores});
  SpreadOverGpus(grants, seats);
  const bool unbound = std::ranges::all_of(grants, [&](const Grant& grant) { return grant.cores == grants[0].cores; });
  if (unbound) {
    MoveToNearCores(grants, seats);
  } else {
    TradeForNearGpus(grants, seats);
  }
  for (int core = 0; core < kMostCores; ++core) {
    const auto users = std::ranges::count_if(seats, [core](const Seat& seat) { return seat.cores[core]; });
    for (Seat& seat : seats) seat.share += seat.cores[core] ? 1.0 / static_cast<double>(users) : 0;
  }
  return seats;
}

Seat TakeSeat(World& world, const std::vector<VisibleGpu>& gpus, const std::string& root) {
  Grant mine = {.cores = AllowedCores(), .gpus = gpus};
  for (const VisibleGpu& gpu : gpus) {
    const std::string path = absl::StrCat(root, "sys/bus/pci/devices/", gpu.bus, "/local_cpulist");
    mine.near.push_back(ParseCores(ReadFile(path).value_or("")));
  }
  const std::vector<std::string> all = world.AllGather(wire::Encode(mine));
  std::map<int, std::vector<int>> hosts;
  for (int rank = 0; rank < world.size(); ++rank) hosts[world.host_leaders()[rank]].push_back(rank);

  Seat seat;
  for (const auto& [leader, ranks] : hosts) {
    const bool here = leader == world.host_leaders()[world.rank()];
    if (!here && world.rank() != 0) continue;  // The first rank logs for all.
    std::vector<Grant> grants;
    for (const int rank : ranks) grants.push_back(wire::Decode<Grant>(all[rank]));
    const std::vector<Seat> seats = PlanSeats(grants);
    LogSeats(ranks, grants, seats);
    if (here) seat = seats[world.host_rank()];
  }
  if (seat.cores != mine.cores) PinThreads(seat.cores);
  return seat;
}

}  // namespace moiety
