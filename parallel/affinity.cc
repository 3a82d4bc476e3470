#include "parallel/affinity.h"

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
// A rank runs steps, stages pushes and serves calls all at once. Cores far from its GPU are better than having fewer
// than this many.
constexpr size_t kEnoughCores = 4;

using CpuMask = std::array<cpu_set_t, kMostCores / CPU_SETSIZE>;

// The CUDA ordinal under which a rank sees the GPU `id`, or -1 if it cannot see that GPU.
int OrdinalOf(const RankResources& given, const std::string& id) {
  for (int gpu = 0; gpu < std::ssize(given.gpus); ++gpu) {
    if (given.gpus[gpu].id == id) return gpu;
  }
  return -1;
}

// Gives each rank in turn the least used GPU that it can get. It may take an earlier rank's GPU if that rank can move
// to another, and so on down a chain; `moves` is a breadth-first search over such chains.
void SpreadOverGpus(const std::vector<RankResources>& resources, std::vector<RankAssignment>& assignments) {
  struct Move {
    int rank;
    int gpu;
    int after;  // The move that takes the GPU which this rank leaves, or -1 if this is the new rank.
  };
  std::map<std::string, int> users;
  for (int rank = 0; rank < std::ssize(resources); ++rank) {
    std::vector<Move> moves;
    std::vector<bool> asked(resources.size());
    const auto ask = [&](int mover, int after) {
      asked[mover] = true;
      for (int gpu = 0; gpu < std::ssize(resources[mover].gpus); ++gpu) moves.push_back({mover, gpu, after});
    };
    const auto target = [&](int move) { return resources[moves[move].rank].gpus[moves[move].gpu].id; };
    ask(rank, -1);
    if (moves.empty()) continue;
    int best = 0;
    for (int move = 0; move < std::ssize(moves); ++move) {
      if (users[target(move)] < users[target(best)]) best = move;
      for (int other = 0; other < rank; ++other) {
        const int gpu = assignments[other].gpu;
        if (!asked[other] && gpu >= 0 && resources[other].gpus[gpu].id == target(move)) ask(other, move);
      }
    }
    ++users[target(best)];
    for (int move = best; move >= 0; move = moves[move].after) assignments[moves[move].rank].gpu = moves[move].gpu;
  }
}

bool IsFar(const RankResources& given, int gpu) {
  return given.near[gpu].any() && (given.near[gpu] & given.cores).none();
}

// Swaps the GPUs of two ranks while that leaves fewer ranks with a far one. It brings no other GPU into use, since a
// trainer may own the host's other GPUs.
void TradeForNearGpus(const std::vector<RankResources>& resources, std::vector<RankAssignment>& assignments) {
  for (bool traded = true; std::exchange(traded, false);) {
    for (size_t a = 0; a < assignments.size(); ++a) {
      for (size_t b = a + 1; b < assignments.size(); ++b) {
        if (assignments[a].gpu < 0 || assignments[b].gpu < 0) continue;
        const int for_a = OrdinalOf(resources[a], resources[b].gpus[assignments[b].gpu].id);
        const int for_b = OrdinalOf(resources[b], resources[a].gpus[assignments[a].gpu].id);
        if (for_a < 0 || for_b < 0) continue;
        const int far_now = IsFar(resources[a], assignments[a].gpu) + IsFar(resources[b], assignments[b].gpu);
        if (IsFar(resources[a], for_a) + IsFar(resources[b], for_b) >= far_now) continue;
        assignments[a].gpu = for_a;
        assignments[b].gpu = for_b;
        traded = true;
      }
    }
  }
}

// Narrows each rank's cores to those near its GPU, unless that leaves it too few. All ranks must have been given the
// same cores.
void MoveToNearCores(const std::vector<RankResources>& resources, std::vector<RankAssignment>& assignments) {
  const Cores& granted = resources.front().cores;
  std::vector<Cores> wanted;
  wanted.reserve(assignments.size());
  for (size_t rank = 0; rank < assignments.size(); ++rank) {
    wanted.push_back(assignments[rank].gpu < 0 ? Cores() : granted & resources[rank].near[assignments[rank].gpu]);
  }
  const size_t enough = std::clamp<size_t>(granted.count() / assignments.size(), 1, kEnoughCores);
  for (size_t rank = 0; rank < assignments.size(); ++rank) {
    const size_t rivals = std::count(wanted.begin(), wanted.end(), wanted[rank]);
    if (wanted[rank].count() >= enough * rivals) assignments[rank].cores = wanted[rank];
  }
}

// Sets the affinity of every thread of this process, since MPI, CUDA and the heartbeat have already started some. Later
// threads inherit it.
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

// Whether some rank cannot see the GPU of another.
bool AnyGpuIsHidden(const std::vector<RankResources>& resources, const std::vector<RankAssignment>& assignments) {
  for (size_t owner = 0; owner < resources.size(); ++owner) {
    if (assignments[owner].gpu < 0) continue;
    const std::string& id = resources[owner].gpus[assignments[owner].gpu].id;
    if (std::ranges::any_of(resources, [&id](const RankResources& given) { return OrdinalOf(given, id) < 0; }))
      return true;
  }
  return false;
}

void LogAssignments(const std::vector<int>& ranks, const std::vector<RankResources>& resources,
                    const std::vector<RankAssignment>& assignments) {
  std::vector<int> far;
  std::vector<int> cramped;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const int gpu = assignments[i].gpu;
    if (gpu < 0) continue;
    LogInfo("rank ", ranks[i], " has GPU ", gpu, " (", resources[i].gpus[gpu].bus, ") and cores ",
            CoresText(assignments[i].cores));
    if (IsFar(resources[i], gpu)) far.push_back(ranks[i]);
    if (assignments[i].cores.count() < kEnoughCores && resources[i].near[gpu].count() >= kEnoughCores) {
      cramped.push_back(ranks[i]);
    }
  }
  if (AnyGpuIsHidden(resources, assignments)) {
    LogWarning(
        "ranks ", absl::StrJoin(ranks, ", "), " share a host but cannot see each other's GPUs. That rules out peer ",
        "memory, and under Slurm NCCL may fail with \"invalid device ordinal\". Ask for --gpus-per-node, or pass ",
        "--gpu-bind=none to srun; its --gres-flags=allow-task-sharing mends NCCL alone");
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

std::vector<RankAssignment> PlanAssignments(const std::vector<RankResources>& resources) {
  std::vector<RankAssignment> assignments;
  assignments.reserve(resources.size());
  for (const RankResources& given : resources) assignments.push_back({.cores = given.cores});
  SpreadOverGpus(resources, assignments);
  const bool unbound =
      std::ranges::all_of(resources, [&](const RankResources& given) { return given.cores == resources[0].cores; });
  if (unbound) {
    MoveToNearCores(resources, assignments);
  } else {
    TradeForNearGpus(resources, assignments);
  }
  for (int core = 0; core < kMostCores; ++core) {
    const auto users =
        std::ranges::count_if(assignments, [core](const RankAssignment& assignment) { return assignment.cores[core]; });
    for (RankAssignment& assignment : assignments)
      assignment.share += assignment.cores[core] ? 1.0 / static_cast<double>(users) : 0;
  }
  return assignments;
}

RankAssignment AssignGpuAndCores(World& world, const std::vector<VisibleGpu>& gpus, const std::string& root) {
  RankResources mine = {.cores = AllowedCores(), .gpus = gpus};
  for (const VisibleGpu& gpu : gpus) {
    const std::string path = absl::StrCat(root, "sys/bus/pci/devices/", gpu.bus, "/local_cpulist");
    mine.near.push_back(ParseCores(ReadFile(path).value_or("")));
  }
  const std::vector<std::string> all = world.AllGather(wire::Encode(mine));
  std::map<int, std::vector<int>> hosts;
  for (int rank = 0; rank < world.size(); ++rank) hosts[world.host_leaders()[rank]].push_back(rank);

  RankAssignment assignment;
  for (const auto& [leader, ranks] : hosts) {
    const bool here = leader == world.host_leaders()[world.rank()];
    if (!here && world.rank() != 0) continue;  // Rank 0 plans for the other hosts too, only to log their assignments.
    std::vector<RankResources> resources;
    for (const int rank : ranks) resources.push_back(wire::Decode<RankResources>(all[rank]));
    const std::vector<RankAssignment> assignments = PlanAssignments(resources);
    LogAssignments(ranks, resources, assignments);
    if (here) assignment = assignments[world.host_rank()];
  }
  if (assignment.cores != mine.cores) PinThreads(assignment.cores);
  return assignment;
}

Status CheckGpuModels(World& world, const std::string& model, int tp_size) {
  const std::vector<std::string> models = world.AllGather(model);
  for (int rank = 0; rank < world.size(); ++rank) {
    const int first = rank - rank % tp_size;
    if (models[rank] == models[first]) continue;
    return absl::FailedPreconditionError(absl::StrCat("rank ", first, " has an ", models[first], " and rank ", rank,
                                                      " an ", models[rank], ", which may round ",
                                                      "differently; use one model of GPU for each tensor-parallel "
                                                      "group, and for the whole job under --deterministic"));
  }
  return OkStatus();
}

}  // namespace moiety
