// The job's ranks, and control messages among them. Calls are collective and come from the main thread.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/status.h"

namespace moiety {

struct WorldState;

// A rank that is silent for the timeout ends the whole job with a message that names it, so calls return no errors
// about peers. Waits sleep rather than spin.
class World {
 public:
  // Starts MPI; once in a process.
  static StatusOr<std::unique_ptr<World>> Start(double rank_timeout_seconds);
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  int rank() const;
  int size() const;
  // Among the ranks of this host.
  int host_rank() const;
  int host_size() const;
  // For every rank, the lowest rank on its host.
  const std::vector<int>& host_leaders() const;
  double timeout_seconds() const;

  // From rank 0. The others may wait for any length of time.
  void Broadcast(std::string& message);
  // Rank 0 gets every rank's message; the others get nothing.
  std::vector<std::string> Gather(const std::string& message);
  std::vector<std::string> AllGather(const std::string& message);
  // The same status on every rank: the first error, naming its rank unless every rank has it.
  Status Agree(const Status& mine);

  // Logs the cause and ends every rank with a non-zero status. Not collective; any thread.
  [[noreturn]] void Abort(const std::string& cause);

  WorldState& state() { return *state_; }

 private:
  explicit World(std::unique_ptr<WorldState> state);

  std::unique_ptr<WorldState> state_;
};

}  // namespace moiety
