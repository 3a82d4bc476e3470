// All the ranks of a job, and the control messages (small strings in host memory) that they send each other. Tensors go
// through a Communicator instead.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/status.h"

namespace moiety {

class Communicator;

// What World::Receive returns.
struct RankMessage {
  int from = 0;
  std::string bytes;
};

// One rank's view of the job. The engine runs on the MPI implementation, from Start; unit tests have another whose
// ranks are threads of one process (tests/ranks/thread_world.h).
//
// Unless it says otherwise, a call that sends messages is collective: every rank makes it, in the same order, from its
// main thread. Calls return no errors about other ranks, because a rank that dies or stays silent ends the whole job
// with a message that names it. A waiting rank sleeps rather than spins, so ranks can share cores.
class World {
 public:
  // Joins the job that mpirun or srun started. Without a launcher, the process is a job of one rank. Call it once in a
  // process.
  static StatusOr<std::unique_ptr<World>> Start(double rank_timeout_seconds);

  World() = default;
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  virtual ~World() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // For every rank, the lowest rank on the same host. Two ranks share a host if their entries are equal.
  virtual const std::vector<int>& host_leaders() const = 0;
  // This rank's position among the ranks of its host, and their number.
  int host_rank() const;
  int host_size() const;
  // The value of --rank-timeout.
  virtual double timeout_seconds() const = 0;

  // Replaces `message` on every other rank with rank 0's. Those ranks wait without a deadline, since rank 0 may be
  // idle.
  virtual void Broadcast(std::string& message) = 0;
  // Returns every rank's message, in rank order, on rank 0, and nothing on the other ranks.
  std::vector<std::string> Gather(const std::string& message);
  // Returns every rank's message on every rank. It has no deadline, since some ranks may load far slower than others.
  std::vector<std::string> AllGather(const std::string& message);
  // Returns the same status on every rank: OK if all passed OK, or else the error of the lowest rank that failed. The
  // message names that rank unless all ranks had the same error.
  Status Agree(const Status& mine);

  // Messages from one rank to another, for threads that work in the background. They are not collective, never mix with
  // the messages above, and have no deadline. Any threads may Send at once, to any rank but their own. One thread on
  // each rank may Receive, which waits for the next message from any rank. One sender's messages arrive in order.
  virtual void Send(int to, const std::string& message) = 0;
  virtual RankMessage Receive() = 0;

  // Makes a communicator for tensors in host memory. Every rank calls it, each with the ascending list of the ranks
  // that it is to share one with, itself included. MakeCommunicator is the usual way in.
  virtual std::unique_ptr<Communicator> ConnectCpus(const std::vector<int>& members) = 0;

  // Logs the cause and ends every rank with a non-zero exit status. It is not collective, and any thread may call it.
  [[noreturn]] void Abort(const std::string& cause);

 private:
  // Gather. With `has_deadline`, a rank that is alive but never sends its message ends the job too.
  virtual std::vector<std::string> GatherOnRankZero(const std::string& message, bool has_deadline) = 0;
  // Ends the processes of the other ranks, and may end this one.
  virtual void EndOtherRanks() = 0;
};

}  // namespace moiety
