// Which GPU and which cores each rank of a host takes.
#pragma once

#include <bitset>
#include <string>
#include <tuple>
#include <vector>

#include "kernels/gpus.h"

namespace moiety {

class World;

using Cores = std::bitset<4096>;

// Linux's lists, such as "0-3,8". Anything else reads as no cores.
Cores ParseCores(const std::string& list);
std::string CoresText(const Cores& cores);

// Of the calling thread.
Cores AllowedCores();

// What the launcher gave a rank.
struct Grant {
  Cores cores;
  std::vector<VisibleGpu> gpus;  // None on the CPU.
  std::vector<Cores> near;       // One for each GPU; empty where the host does not say.

  static auto Fields(auto& self) { return std::tie(self.cores, self.gpus, self.near); }
};

struct Seat {
  int gpu = -1;      // A CUDA ordinal of this rank's.
  Cores cores;       // Never any that were not granted.
  double share = 0;  // How many cores that makes, with one that n ranks may use as 1 / n.
};

// For the ranks of one host. They share a GPU only as far as what they see forces them to. Ranks that were bound to
// different cores stay there, and trade GPUs to get near ones. Otherwise they move to the cores near their GPU.
std::vector<Seat> PlanSeats(const std::vector<Grant>& grants);

// Collective. Moves every thread of this process to its seat, and logs the seats. `root` has "sys/" in it.
Seat TakeSeat(World& world, const std::vector<VisibleGpu>& gpus, const std::string& root = "/");

}  // namespace moiety
