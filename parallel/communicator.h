// Tensor traffic within a set of ranks: MPI for the CPU, NCCL for GPUs.
#pragma once

#include <memory>
#include <span>

#include "kernels/backend.h"
#include "parallel/world.h"

namespace moiety {

struct Message {
  int peer = 0;  // Within the communicator; may be this rank.
  View data;
};

// Calls are queued on the back end's device by the main thread, in one order on every rank. Views are dense.
// A failure ends the job.
class Communicator : public Reducer {
 public:
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Sum(values) is an all-reduce in place, of F32 or the activation type.

  // Each of `all` holds size() equal slices in rank order, with this rank's already filled in.
  virtual void AllGather(std::span<const View> all) = 0;
  // out = the sum over ranks of slice rank() of `all`.
  virtual void ReduceScatter(View all, View out) = 0;
  // Slice p of each of `sends` becomes slice rank() of the matching one of rank p's `receives`.
  virtual void AllToAll(std::span<const View> sends, std::span<const View> receives);
  // Messages between two ranks match in order and size. Only the ranks named take part.
  virtual void Exchange(std::span<const Message> sends, std::span<const Message> receives) = 0;
};

struct CommunicatorOptions {
  bool ordered = false;     // Sums add in rank order.
  bool peer_memory = true;  // GPUs of one host may bypass NCCL for small collectives.
};

// Collective. Ranks with one `color` form a communicator, in rank order; every color has equally many.
StatusOr<std::unique_ptr<Communicator>> MakeCommunicator(World& world, Backend& backend, int color,
                                                         const CommunicatorOptions& options);

}  // namespace moiety
