// Whether the GPUs of one host should write into each other's memory, and whether that works. Every rank of the job
// calls these functions, and all get the same answer.
#pragma once

#include <span>
#include <vector>

#include "kernels/device.h"
#include "parallel/world.h"

namespace moiety {

// False, with a line in the log, if the user has turned off NCCL's own use of peer memory, or if `members` have more
// than two GPUs and lack NVLink. Over PCIe, writing to every peer is slower than NCCL's ring.
bool MayUsePeerLinks(World& world, const Device& device, const std::vector<int>& members);

// The bytes for each member that TryPeerLinks needs at the start of every buffer.
inline constexpr int kPeerTrialBytes = 256;

// A driver can map a peer's memory over a link that loses writes, as when PCIe's access control is on. So kernels write
// known data to every member's buffer, and read it back from there. `buffers` has each member's, at the address where
// this rank has mapped it, and this rank is `member`. They must hold zeros, and hold zeros again afterwards.
Status TryPeerLinks(World& world, Device& device, int member, std::span<char* const> buffers);

}  // namespace moiety
