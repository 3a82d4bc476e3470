// Turns plans into queued work on one rank, without waiting for the steps before.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "parallel/world.h"
#include "runtime/engine/executor.h"
#include "runtime/worker/forward_pass.h"

namespace moiety {

class StepRunner {
 public:
  StepRunner(const ForwardPass& pass, const Topology& topology, World& world)
      : pass_(pass), topology_(topology), world_(world) {}

  Status Allocate(const EngineLimits& limits);
  // Collective. Decode steps will replay graphs: one for each of some batch sizes and each of `stages`, which ascend.
  Status CaptureGraphs(const EngineLimits& limits, const std::vector<LoraStages>& stages);

  void Launch(const StepPlan& plan);
  // The oldest step not yet collected. Only a group's first rank has results, and it alone must call this.
  GroupResult Collect();

  int64_t graph_steps() const { return graph_steps_; }

 private:
  // Host memory that a step's copies use. It is not written again until that step is done.
  struct Flight {
    Arena memory;
    View inputs;
    View seen;
    StepOutputs outputs;
    OutputShape shape;
    std::unique_ptr<Event> begun;
    std::unique_ptr<Event> done;
  };

  InputLayout Upload(const GroupPlan& plan, int64_t padded_rows, Flight& flight);

  const ForwardPass& pass_;
  Topology topology_;
  World& world_;
  std::array<Flight, kStepsInFlight> flights_;
  std::map<int64_t, std::map<LoraStages, std::unique_ptr<Graph>>> graphs_;  // By rows.
  int drafts_ = 0;
  int64_t launched_ = 0;
  int64_t collected_ = 0;
  int64_t graph_steps_ = 0;
};

}  // namespace moiety
