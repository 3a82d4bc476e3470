// Process settings that MPI and NCCL need in order to work across the hosts of a real cluster. A value that the user or
// the site has set always wins.
#pragma once

#include <string>

#include "parallel/world.h"

namespace moiety {

std::string HostName();

// Whether this host has an InfiniBand or RoCE card. `root` is the folder that holds "sys/"; tests pass a mock one.
bool HasInfiniBand(const std::string& root = "/");

// Call it before MPI starts, while the process has one thread. It does three things:
//  - Keeps Open MPI's TCP transport off the local bridges of Docker and libvirt. A bridge has the same address on every
//    host, so a connection to a peer's bridge comes back to the caller's own host.
//  - Stops NCCL from registering the buffers of CUDA graphs with the network card, which can hang it on InfiniBand
//    (https://github.com/NVIDIA/nccl/issues/2389).
//  - Raises the soft limit on locked memory to the hard one. InfiniBand locks its buffers, and Slurm copies the login
//    node's soft limit to a job.
void SetNetworkDefaults();

// Collective. Returns a warning if the job spans several hosts and a rank with InfiniBand may lock only a limited
// amount of memory, or else "".
std::string LockedMemoryWarning(World& world, const std::string& root = "/");

}  // namespace moiety
