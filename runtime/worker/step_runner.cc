#include "runtime/worker/step_runner.h"

#include <algorithm>

#include "parallel/wait.h"

namespace moiety {
namespace {

// Each is at most half as large again as the one before. Largest first, so scratch memory grows once.
std::vector<int64_t> GraphSizes(int64_t most) {
  std::vector<int64_t> sizes;
  for (int64_t power = 1; power < most; power *= 2) {
    sizes.push_back(power);
    if (power >= 2 && power + power / 2 < most) sizes.push_back(power + power / 2);
  }
  sizes.push_back(most);
  std::ranges::reverse(sizes);
  return sizes;
}

bool IsDecode(const GroupPlan& plan, int drafts) {
  if (drafts > 0) return std::ranges::all_of(plan.sequences, &SequenceStep::verifies);
  return plan.tokens.size() == plan.sequences.size() && plan.targets.empty();
}

OutputShape ShapeOf(const GroupPlan& plan, bool padded, int drafts) {
  OutputShape shape{.scored_rows = std::ssize(plan.targets),
                    .top_logprobs = plan.top_logprobs,
                    .route_rows = plan.return_routes ? std::ssize(plan.tokens) : 0,
                    .counted = drafts > 0};
  for (size_t row = 0; row < plan.sequences.size(); ++row) {
    if (plan.sequences[row].sample) shape.sampled.push_back(static_cast<int32_t>(padded ? row : shape.sampled.size()));
  }
  return shape;
}

}  // namespace

Status StepRunner::Allocate(const EngineLimits& limits) {
  Device& device = pass_.backend().device();
  drafts_ = limits.draft_tokens;
  for (Flight& flight : flights_) {
    flight.memory.Plan(flight.inputs, DType::kI32, pass_.inputs().rows, 1);
    flight.memory.Plan(flight.seen, DType::kI32, pass_.seen().rows, pass_.seen().cols);
    flight.outputs.Plan(limits, flight.memory);
    RETURN_IF_ERROR(flight.memory.AllocateHost(device));
    flight.begun = device.NewEvent();
    flight.done = device.NewEvent();
    flight.done->Record();
  }
  return OkStatus();
}

Status StepRunner::CaptureGraphs(const EngineLimits& limits, const std::vector<LoraStages>& stages) {
  Flight& flight = flights_.front();
  for (const int64_t sequences : GraphSizes(limits.max_num_seqs)) {
    const int64_t rows = sequences * (drafts_ + 1);
    for (const LoraStages lora : stages) {
      const PassShape shape{.layout = Upload({}, rows, flight),
                            .lora = lora,
                            .peers = {rows, /*fixed_capacity=*/true},
                            .most_sampling = sequences};
      pass_.Run(shape);
      flight.done->Record();
      Await(*flight.done, world_);
      StatusOr<std::unique_ptr<Graph>> graph = pass_.backend().device().Capture([this, shape] { pass_.Run(shape); });
      RETURN_IF_ERROR(
          world_.Agree(WithContext(graph.status(), "cannot capture a decode graph (--enforce-eager does without)")));
      graphs_[rows][lora] = *std::move(graph);
    }
  }
  return OkStatus();
}

InputLayout StepRunner::Upload(const GroupPlan& plan, int64_t padded_rows, Flight& flight) {
  Backend& backend = pass_.backend();
  const auto rotation = static_cast<int32_t>(launched_ % (1 << 30)) + topology_.dp_rank();
  InputLayout layout = PackInputs(plan, padded_rows, drafts_, pass_.caches(), rotation, flight.inputs);
  backend.device().Copy(flight.inputs.Rows(0, layout.words), pass_.inputs().Rows(0, layout.words));
  if (!plan.pages.empty()) {
    backend.ScatterInts(pass_.inputs(layout.page_updates).Shaped(std::ssize(plan.pages), 2), pass_.caches().tables());
  }
  for (const SeenTokens& seen : plan.seen) {
    const View bits = flight.seen.Rows(seen.slot, 1);
    std::fill_n(bits.as<uint32_t>(), bits.cols, 0);
    for (const int32_t token : seen.tokens) bits.as<uint32_t>()[token / 32] |= 1U << (token % 32);
    backend.device().Copy(bits, pass_.seen().Rows(seen.slot, 1));
  }
  return layout;
}

void StepRunner::Launch(const StepPlan& plan) {
  const GroupPlan& mine = plan.groups[topology_.dp_rank()];
  ExchangeStep peers{.fixed_capacity = true};
  int64_t most_sampling = 0;
  for (const GroupPlan& group : plan.groups) {
    peers.fixed_capacity &= IsDecode(group, drafts_);
    peers.most_rows = std::max(peers.most_rows, std::ssize(group.tokens));
    most_sampling = std::max(most_sampling, std::ranges::count(group.sequences, true, &SequenceStep::sample));
  }
  // This follows from the plan alone, so every rank picks the same graph.
  const auto graphs = peers.fixed_capacity ? graphs_.lower_bound(peers.most_rows) : graphs_.end();
  const bool replay = graphs != graphs_.end();

  Flight& flight = flights_[launched_ % kStepsInFlight];
  Await(*flight.done, world_);
  flight.begun->Record();
  InputLayout layout = Upload(mine, replay ? graphs->first : 0, flight);
  if (replay) {
    std::prev(graphs->second.upper_bound(plan.lora))->second->Launch();
    ++graph_steps_;
  } else {
    pass_.Run({std::move(layout), plan.lora, peers, most_sampling, mine.top_logprobs});
  }
  if (topology_.tp_rank() == 0) {
    flight.shape = ShapeOf(mine, replay, drafts_);
    pass_.outputs().CopyTo(flight.outputs, flight.shape, pass_.backend().device());
  }
  flight.done->Record();
  ++launched_;
}

GroupResult StepRunner::Collect() {
  MOIETY_CHECK(collected_ < launched_ && launched_ - collected_ <= kStepsInFlight);
  const Flight& flight = flights_[collected_++ % kStepsInFlight];
  Await(*flight.done, world_);
  GroupResult result = flight.outputs.Read(flight.shape);
  result.device_seconds = flight.done->SecondsSince(*flight.begun);
  return result;
}

}  // namespace moiety
