// The communicators for tensors in GPU memory, which MakeCommunicator puts together. Every rank of the job calls these
// functions, each with the ascending list of the ranks that it is to share a communicator with.
#pragma once

#include <memory>
#include <vector>

#include "parallel/communicator.h"
#include "parallel/peer_memory.h"
#include "parallel/world.h"

namespace moiety {

StatusOr<std::unique_ptr<Communicator>> MakeNcclCommunicator(World& world, Device& device,
                                                             const std::vector<int>& members);

// Wraps `large` so that small collectives write straight into the other GPUs' memory, and only large ones reach it.
// Returns `large` itself if the members cannot map each other's memory.
StatusOr<std::unique_ptr<Communicator>> AddPeerMemory(std::unique_ptr<Communicator> large, World& world, Device& device,
                                                      const std::vector<int>& members);

// MapPeerMemory, for at least two GPUs on each host. `cargo` is what goes through NCCL if that fails, for the warning.
StatusOr<std::unique_ptr<PeerMemory>> MapGpuPeerMemory(World& world, Device& device, const std::vector<int>& members,
                                                       int64_t bytes, const char* cargo);

}  // namespace moiety
