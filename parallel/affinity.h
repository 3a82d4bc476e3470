// GPU assignment and CPU affinity: which GPU each rank of a host uses, and which cores its threads may run on.
#pragma once

#include <bitset>
#include <string>
#include <vector>

#include "kernels/gpus.h"

namespace moiety {

class World;

// A set of CPU cores, by Linux's numbering.
using Cores = std::bitset<4096>;

// Reads and writes Linux's CPU lists, such as "0-3,8". Any other text reads as the empty set.
Cores ParseCores(const std::string& list);
std::string CoresText(const Cores& cores);

// The calling thread's CPU affinity.
Cores AllowedCores();

// The cores and GPUs that the launcher lets one rank use.
struct RankResources {
  Cores cores;
  std::vector<VisibleGpu> gpus;  // By CUDA ordinal. Empty when the engine runs on the CPU.
  // For each of `gpus`, the cores on its NUMA node; an empty set if Linux does not say.
  std::vector<Cores> near;
};

// The GPU and the cores chosen for one rank.
struct RankAssignment {
  int gpu = -1;      // The CUDA ordinal as this rank sees it, or -1 on the CPU.
  Cores cores;       // A subset of RankResources::cores.
  double share = 0;  // The number of `cores`, where a core that n ranks may use counts as 1 / n.
};

// Chooses for all the ranks of one host. Ranks share a GPU only if the GPUs that each can see leave no other choice.
// If the launcher bound the ranks to different cores, they keep those cores and swap GPUs so that each has a near one.
// If it gave them all the same cores, each narrows its affinity to the cores near its GPU.
std::vector<RankAssignment> PlanAssignments(const std::vector<RankResources>& resources);

// Collective. Plans the assignments of every host, logs them, sets the CPU affinity of every thread of this process,
// and returns this rank's assignment. `root` is the folder that holds "sys/"; tests pass a mock one.
RankAssignment AssignGpuAndCores(World& world, const std::vector<VisibleGpu>& gpus, const std::string& root = "/");

// Collective. The ranks of a tensor-parallel group each run the routers, and must get the same bits. Libraries choose
// their kernels by the model of GPU, so this refuses a group of `tp_size` consecutive ranks that mixes models. `model`
// is this rank's.
Status CheckGpuModels(World& world, const std::string& model, int tp_size);

}  // namespace moiety
