// The pieces that the MPI implementation of World is built from. Only this folder's MPI sources include it, so the
// rest of the project does not need MPI's header.
#pragma once

#include <mpi.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "parallel/world.h"

namespace moiety {

// A thread through which rank 0 and each other rank show each other that they are alive, whatever their main threads
// are doing. It ends the job when a rank has been silent for --rank-timeout. Construction is collective.
class Heartbeat {
 public:
  // `host_names` has one entry for each rank, for the error message.
  Heartbeat(World& world, std::vector<std::string> host_names);
  Heartbeat(const Heartbeat&) = delete;
  Heartbeat& operator=(const Heartbeat&) = delete;
  ~Heartbeat();

 private:
  void Run();

  World& world_;
  std::vector<std::string> host_names_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stop_ = false;
  std::thread thread_;
};

// Sleeps until the requests are done. The heartbeat ends the job if a peer dies meanwhile. With `has_deadline`, a peer
// that is alive but never answers ends it too.
void AwaitRequests(std::span<MPI_Request> requests, World& world, bool has_deadline);

// World::ConnectCpus, over MPI.
std::unique_ptr<Communicator> MakeMpiCommunicator(World& world, const std::vector<int>& members);

}  // namespace moiety
