// Runs step plans on one rank: it uploads a step's inputs, queues the forward pass or replays its CUDA graph, and
// copies the results back. It queues each step while the device is still running the one before.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "parallel/wait.h"
#include "runtime/engine/executor.h"
#include "runtime/worker/forward_pass.h"

namespace moiety {

class StepRunner {
 public:
  StepRunner(const ForwardPass& pass, const Topology& topology, World& world)
      : pass_(pass), topology_(topology), world_(world), watchdog_(DeviceWatchdog(pass.backend().device(), world)) {}

  Status Allocate(const EngineLimits& limits);
  // Captures a decode graph for each of a range of batch sizes and each of `stages`, which must be in ascending order.
  // A decode step then replays the smallest graph that covers it. Every rank must call this.
  Status CaptureGraphs(const EngineLimits& limits, const std::vector<LoraStages>& stages);

  void Launch(const StepPlan& plan);
  // Waits for the oldest step not yet collected. The first rank of each tensor-parallel group must call this once for
  // every step. The others have no results, and must not.
  GroupResult Collect();

  int64_t graph_steps() const { return graph_steps_; }

 private:
  // The host buffers and events of one step in flight. They are reused only when that step is done.
  struct StepBuffers {
    Arena memory;
    View inputs;
    View seen;
    View adjustments;
    StepOutputs outputs;
    OutputShape shape;
    std::unique_ptr<Event> begun;
    std::unique_ptr<Event> done;
  };

  InputLayout Upload(const GroupPlan& plan, GraphSize graph, StepBuffers& buffers);

  const ForwardPass& pass_;
  Topology topology_;
  World& world_;
  Watchdog watchdog_;  // For queueing a step, which blocks if the queue is stuck.
  std::array<StepBuffers, kStepsInFlight> buffers_;
  // By size, then by adapter stages. Under tensor parallelism a second graph follows, for steps whose sampling
  // has any SamplingNeeds.
  std::map<GraphSize, std::map<LoraStages, std::vector<std::unique_ptr<Graph>>>> graphs_;
  EngineLimits limits_;
  int64_t launched_ = 0;
  int64_t collected_ = 0;
  int64_t graph_steps_ = 0;
};

}  // namespace moiety
