// GPU memory that the ranks of one host can all read and write: each has a buffer of the same size, and maps all the
// others' beside its own.
#pragma once

#include <cstdint>
#include <memory>

#include "kernels/device.h"
#include "parallel/world.h"

namespace moiety {

// A member is a rank's position on its host. Buffers start as zeros, and their addresses never change.
class PeerMemory {
 public:
  virtual ~PeerMemory() = default;

  // A member's buffer, where this rank has mapped it. It lies stride() bytes after the previous member's.
  virtual char* data(int member) const = 0;
  virtual int64_t stride() const = 0;

  // A barrier in two halves, which are queued on the device like kernels. All members call them in turn. The work after
  // a member's Wait sees all that the members did before their Signal.
  virtual void Signal() = 0;
  virtual void Wait() = 0;
  // Both halves at once.
  virtual void Barrier() = 0;

  // Releases the memory. The device's queue must be empty.
  virtual void Sleep() = 0;
  // Collective over the whole job. Gives every member a buffer of zeros again, or fails on all ranks.
  virtual Status Wake() = 0;
};

// Collective over the whole job, which has hosts of `ranks_per_host` consecutive ranks (see parallel/hosts.h). Returns
// null if ranks cannot use each other's memory: on the CPU, with one rank a host, or, with a warning, if the GPUs are
// not linked.
StatusOr<std::unique_ptr<PeerMemory>> MapPeerMemory(World& world, Device& device, int ranks_per_host, int64_t bytes);

}  // namespace moiety
