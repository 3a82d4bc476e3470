// Collective operations on tensors among a set of ranks. They go over MPI on the CPU, and over NCCL or peer memory on
// GPUs.
#pragma once

#include <memory>
#include <span>

#include "kernels/backend.h"
#include "parallel/world.h"

namespace moiety {

// One tensor to send to a peer, or the place for one that is received from it.
struct Message {
  int peer = 0;  // The peer's rank within the communicator, which may be this rank's own.
  View data;
};

// The main thread of every member makes the same calls in the same order. A call queues its work on the back end's
// device, like a kernel. All views must be dense. There are no errors to handle, since a failure ends the job.
class Communicator : public Reducer {
 public:
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Whether a sum or an all-gather in which each rank has `bytes` would bypass NCCL.
  virtual bool UsesPeerMemory(int64_t /*bytes*/) const { return false; }

  // Sum(values), inherited from Reducer, is an all-reduce in place, of F32 or the activation type.

  // Each view of `all` has size() equal slices, in rank order. The caller fills in this rank's slice, and the call
  // fills in the others.
  virtual void AllGather(std::span<const View> all) = 0;
  // Point-to-point messages. The nth send from one rank to another matches that rank's nth receive from it, and must
  // have the same size. Ranks with nothing to send or receive need not make the call.
  virtual void Exchange(std::span<const Message> sends, std::span<const Message> receives) = 0;
  // Exchange in two halves. Work that is queued between them may run while the messages travel, and must not touch
  // their memory or use this communicator.
  virtual void StartExchange(std::span<const Message> sends, std::span<const Message> receives) {
    Exchange(sends, receives);
  }
  virtual void FinishExchange() {}
};

struct CommunicatorOptions {
  bool ordered = false;     // Sums add their terms in rank order, so the result does not depend on a tensor's size.
  bool peer_memory = true;  // GPUs of one host may bypass NCCL for small collectives.
};

// Collective over the whole job. The ranks that pass the same `color` share a communicator, in rank order. Every color
// must have the same number of ranks.
StatusOr<std::unique_ptr<Communicator>> MakeCommunicator(World& world, Backend& backend, int color,
                                                         const CommunicatorOptions& options);

}  // namespace moiety
