// The part of this folder that needs MPI's header.
#pragma once

#include <mpi.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "parallel/communicator.h"
#include "parallel/world.h"

namespace moiety {

// Rank 0 and every other rank show each other that they are alive, whatever their main threads are doing.
class Heartbeat {
 public:
  explicit Heartbeat(World& world);
  Heartbeat(const Heartbeat&) = delete;
  Heartbeat& operator=(const Heartbeat&) = delete;
  ~Heartbeat();

 private:
  void Run();

  World& world_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stop_ = false;
  std::thread thread_;
};

struct WorldState {
  bool uses_mpi = false;  // A process that no launcher started runs without it.
  int rank = 0;
  int size = 1;
  double timeout_seconds = 0;
  std::vector<int> host_leaders = {0};
  std::vector<std::string> host_names;
  std::unique_ptr<Heartbeat> heartbeat;
};

// Sleeps until the requests are done. If `bounded`, living peers that never answer end the job too.
void AwaitRequests(std::span<MPI_Request> requests, World& world, bool bounded);

// Collective over the world. `members` are the ranks of the new communicator, in order.
std::unique_ptr<Communicator> MakeMpiCommunicator(World& world, const std::vector<int>& members);
StatusOr<std::unique_ptr<Communicator>> MakeNcclCommunicator(World& world, Device& device,
                                                             const std::vector<int>& members);
// Collective over the world. Returns `large` as it is where the members cannot reach each other's GPU memory.
std::unique_ptr<Communicator> AddPeerMemory(std::unique_ptr<Communicator> large, World& world, Device& device,
                                            const std::vector<int>& members);

}  // namespace moiety
