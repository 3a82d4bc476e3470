// Runs one operation of all ranks on known data, and times it.
#pragma once

#include <functional>

#include "kernels/backend.h"
#include "runtime/check/report.h"

namespace moiety {

// What every part of the check works with.
struct CheckContext {
  World& world;
  Backend& backend;
  CheckReport& report;

  Device& device() const { return backend.device(); }
  // What carries tensors where peer memory does not.
  const char* library() const { return device().is_gpu() ? "NCCL" : "MPI"; }
  // Collective. Device memory, or an error on every rank.
  StatusOr<Buffer> Allocate(int64_t bytes) const;
};

struct Trial {
  std::string what;
  std::string path;
  int64_t sent_bytes = 0;  // By one rank in one run. If it is 0, the row shows the run's time, and else its bandwidth.
  // `prepare` writes the inputs of a run, `run` queues it, and `verify` compares its results. Each `seed` has other
  // data.
  std::function<Status(uint64_t seed)> prepare;
  std::function<void()> run;
  std::function<Status(uint64_t seed)> verify;
};

// Collective. Runs the trial as a prefill would, and then from a graph as a decode step would, and adds its row.
void RunTrial(const CheckContext& context, const Trial& trial);

// Collective. The seconds that the slowest rank takes to finish what `queue` queues, when all start together.
double TimeTogether(const CheckContext& context, const std::function<void()>& queue);

}  // namespace moiety
