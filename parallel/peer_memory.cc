#include "parallel/peer_memory.h"

#include <numeric>

#ifdef MOIETY_HAS_CUDA
#include "parallel/cuda/communicators.h"
#endif

namespace moiety {

StatusOr<std::unique_ptr<PeerMemory>> MapPeerMemory([[maybe_unused]] World& world, [[maybe_unused]] Device& device,
                                                    [[maybe_unused]] int ranks_per_host,
                                                    [[maybe_unused]] int64_t bytes) {
#ifdef MOIETY_HAS_CUDA
  if (device.is_gpu() && ranks_per_host > 1) {
    std::vector<int> members(ranks_per_host);
    std::iota(members.begin(), members.end(), world.rank() - world.rank() % ranks_per_host);
    return MapGpuPeerMemory(world, device, members, bytes, "tokens and experts");
  }
#endif
  return nullptr;
}

}  // namespace moiety
