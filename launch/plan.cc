#include "launch/plan.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <ctime>

#include "core/files.h"
#include "core/log.h"
#include "core/same_file.h"
#include "core/text.h"
#include "eplb/expert_map.h"
#include "eplb/heatmap.h"
#include "eplb/loads_file.h"
#include "eplb/moves.h"
#include "eplb/planner.h"

namespace moiety {
namespace {

// Unlike SameFile alone, this also holds for two outputs that do not exist yet.
bool SamePath(const std::string& a, const std::string& b) { return !a.empty() && (a == b || SameFile(a, b)); }

// Refuses an output that would overwrite another of the command's files. --output may be the same as --current, to
// update a map in place.
Status CheckOutputs(const PlanOptions& options) {
  if (SamePath(options.output, options.loads)) return Invalid("--output would overwrite the loads");
  for (const std::string& other : {options.loads, options.current, options.output}) {
    if (SamePath(options.heatmap, other)) return Invalid("--heatmap would overwrite ", Quoted(other));
  }
  return OkStatus();
}

void PrintImbalance(const std::string& label, const Loads& loads, const Placement& placement) {
  double worst = 1;
  for (size_t layer = 0; layer < loads.size(); ++layer) {
    worst = std::max(worst, Imbalance(RankLoads(loads[layer], placement.layers[layer], placement.ranks)));
  }
  absl::PrintF("%-18s %.4f (worst layer %.4f)\n", label, Imbalance(loads, placement), worst);
}

void PrintFigures(const Loads& loads, const Placement& before, const Placement& after, double seconds) {
  const int64_t slots = std::ssize(loads) * after.slots;
  const int64_t moves = CountMoves(before, after);
  absl::PrintF("%d layers of %d experts, in %d slots on %d ranks\n", loads.size(), after.experts, after.slots,
               after.ranks);
  PrintImbalance("imbalance before", loads, before);
  PrintImbalance("imbalance after", loads, after);
  absl::PrintF("%-18s %d of %d (%.1f%%)\n", "slots moved", moves, slots, 100.0 * moves / slots);
  absl::PrintF("%-18s %.1f ms\n", "planning time", 1e3 * seconds);
}

}  // namespace

Status RunPlan(const PlanOptions& options) {
  RETURN_IF_ERROR(CheckOutputs(options));
  ASSIGN_OR_RETURN(const LoadsFile file, ReadLoads(options.loads));
  if (const auto dense = std::count(file.moe_layers.begin(), file.moe_layers.end(), false); dense > 0) {
    LogWarning("loads: ", dense, " of its layers have no load, and are taken for dense ones");
  }
  const Loads& loads = file.loads;
  const PlacementShape shape{.experts = static_cast<int>(loads[0].size()),
                             .shared_experts = options.num_shared_experts,
                             .slots = options.slots,
                             .ranks = options.ranks,
                             .moe_layers = file.moe_layers,
                             .shared_pool = options.shared_pool};
  if (shape.shared_pool && shape.shared_experts == 0) return Invalid("--shared-pool needs --num-shared-experts");
  if (shape.shared_experts < 0 || shape.shared_experts >= shape.experts) {
    return Invalid("--num-shared-experts must be from 0 to ", shape.experts - 1, ", not ", shape.shared_experts);
  }
  ASSIGN_OR_RETURN(const Placement before, InitialPlacement(shape, options.current));
  const PlanSettings settings{.nodes = options.nodes,
                              .groups = options.groups,
                              .shared_experts = shape.shared_experts,
                              .target = options.target.value_or(1)};
  RETURN_IF_ERROR(CheckPlanSettings(settings, before));
  if (settings.nodes > 1 && settings.groups == 1) LogWarning("a single group spans all nodes; planning over all ranks");

  const std::clock_t start = std::clock();
  const Placement after =
      options.current.empty() ? PlanAfresh(loads, before, settings) : ImprovePlacement(loads, before, settings);
  const double seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;

  if (!options.heatmap.empty()) RETURN_IF_ERROR(WriteFileAtomically(options.heatmap, HeatMapSvg(loads, before, after)));
  RETURN_IF_ERROR(WriteFileAtomically(options.output, FormatExpertMap(after)));
  PrintFigures(loads, before, after, seconds);
  if (options.target && Imbalance(loads, after) > *options.target + 1e-9) {
    LogWarning("--target ", *options.target, " was not reached: what is left needs more --slots",
               options.current.empty() ? "" : ", or is within the sampling noise of the counts");
  }
  return OkStatus();
}

}  // namespace moiety
