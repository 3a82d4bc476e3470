#include "runtime/worker/step_runner.h"

#include <algorithm>
#include <span>

namespace moiety {
namespace {

// 1, 2, 3, 4, 6, 8, 12 and so on, up to `most`.
std::vector<int64_t> RoundSizes(int64_t most) {
  std::vector<int64_t> sizes;
  for (int64_t power = 1; power < most; power *= 2) {
    sizes.push_back(power);
    if (power >= 2 && power + power / 2 < most) sizes.push_back(power + power / 2);
  }
  sizes.push_back(most);
  return sizes;
}

// The sizes that get a graph. The largest comes first, so that the back end's scratch memory grows only once.
std::vector<GraphSize> GraphSizes(const EngineLimits& limits) {
  std::vector<GraphSize> sizes;
  const int drafts = limits.head_drafts();
  for (const int64_t sequences : RoundSizes(limits.max_num_seqs)) sizes.push_back({drafts, sequences * (1 + drafts)});
  if (limits.suffix_drafts) {
    for (const int64_t rows : RoundSizes(limits.most_decode_rows())) {
      if (rows > 1) sizes.push_back({limits.draft_tokens, rows});
    }
  }
  std::ranges::reverse(sizes);
  return sizes;
}

bool IsDecode(const GroupPlan& plan, const EngineLimits& limits) {
  const auto decodes = [&limits](const SequenceStep& sequence) {
    return sequence.verifies || (sequence.rows == 1 && limits.head_drafts() == 0);
  };
  return plan.targets.empty() && std::ranges::all_of(plan.sequences, decodes);
}

OutputShape ShapeOf(const GroupPlan& plan, const InputLayout& layout) {
  OutputShape shape{.sampled = layout.first_samples,
                    .scored_rows = std::ssize(plan.targets),
                    .top_logprobs = plan.top_logprobs,
                    .route_rows = plan.return_routes ? std::ssize(plan.tokens) : 0,
                    .counted = layout.counted};
  for (const SequenceStep& sequence : plan.sequences) {
    if (sequence.sample) shape.alternatives.push_back(sequence.sampling.alternatives);
  }
  return shape;
}

}  // namespace

Status StepRunner::Allocate(const EngineLimits& limits) {
  Device& device = pass_.backend().device();
  limits_ = limits;
  for (StepBuffers& buffers : buffers_) {
    buffers.memory.Plan(buffers.inputs, DType::kI32, pass_.inputs().rows, 1);
    buffers.memory.Plan(buffers.seen, DType::kI32, pass_.seen().rows, pass_.seen().cols);
    buffers.memory.Plan(buffers.adjustments, DType::kI32, 1, pass_.adjustments().staging_words());
    buffers.outputs.Plan(limits, buffers.memory);
    RETURN_IF_ERROR(buffers.memory.AllocateHost(device));
    buffers.begun = device.NewEvent();
    buffers.done = device.NewEvent();
    buffers.done->Record();
  }
  return OkStatus();
}

Status StepRunner::CaptureGraphs(const EngineLimits& limits, const std::vector<LoraStages>& stages) {
  StepBuffers& buffers = buffers_.front();
  std::vector<SamplingNeeds> samplings(1);
  if (topology_.tp_size > 1) samplings.push_back(SamplingNeeds::All());
  for (const GraphSize size : GraphSizes(limits)) {
    const int64_t rows = size.rows;
    for (const LoraStages lora : stages) {
      for (const SamplingNeeds& needs : samplings) {
        const Watchdog::Scope watched(watchdog_);
        PassShape shape{.layout = Upload({}, size, buffers),
                        .lora = lora,
                        .peers = {.most_rows = rows},
                        .most_sampling = rows / (1 + limits.head_drafts())};
        shape.layout.needs = needs;
        pass_.Run(shape);
        buffers.done->Record();
        Await(*buffers.done, world_);
        StatusOr<std::unique_ptr<Graph>> graph = pass_.backend().device().Capture([this, shape] { pass_.Run(shape); });
        RETURN_IF_ERROR(
            world_.Agree(WithContext(graph.status(), "cannot capture a decode graph (--enforce-eager does without)")));
        graphs_[size][lora].push_back(*std::move(graph));
      }
    }
  }
  return OkStatus();
}

InputLayout StepRunner::Upload(const GroupPlan& plan, GraphSize graph, StepBuffers& buffers) {
  Backend& backend = pass_.backend();
  const auto rotation = static_cast<int32_t>(launched_ % (1 << 30)) + topology_.dp_rank();
  InputLayout layout = PackInputs(plan, graph, limits_, pass_.caches(), rotation, buffers.inputs);
  backend.device().Copy(buffers.inputs.Rows(0, layout.words), pass_.inputs().Rows(0, layout.words));
  if (!plan.pages.empty()) {
    backend.ScatterInts(pass_.inputs(layout.page_updates).Shaped(std::ssize(plan.pages), 2), pass_.caches().tables());
  }
  for (const SeenTokens& seen : plan.seen) {
    const View bits = buffers.seen.Rows(seen.sequence_index, 1);
    std::fill_n(bits.as<uint32_t>(), bits.cols, 0);
    for (const int32_t token : seen.tokens) bits.as<uint32_t>()[token / 32] |= 1U << (token % 32);
    backend.device().Copy(bits, pass_.seen().Rows(seen.sequence_index, 1));
  }
  pass_.adjustments().Upload(plan.adjustments, buffers.adjustments, backend, [this, &buffers] {
    buffers.done->Record();
    Await(*buffers.done, world_);
  });
  return layout;
}

void StepRunner::Launch(const StepPlan& plan) {
  const GroupPlan& mine = plan.groups[topology_.dp_rank()];
  ExchangeStep peers{.may_wait = true};
  bool all_decode = true;
  bool sampling_needs = false;
  int64_t most_sampling = 0;
  int drafts = 0;
  // Without expert parallelism the groups share no collective, so one keeps its graph while another prefills.
  for (const GroupPlan& group : topology_.expert_parallel ? std::span(plan.groups) : std::span(&mine, 1)) {
    all_decode &= IsDecode(group, limits_);
    sampling_needs |= SamplingNeeds::Of(group).any();
    if (std::ranges::any_of(group.sequences, &SequenceStep::verifies)) drafts = limits_.draft_tokens;
    peers.group_rows.push_back(std::ssize(group.tokens));
    peers.most_rows = std::max(peers.most_rows, std::ssize(group.tokens));
    most_sampling = std::max(most_sampling, std::ranges::count(group.sequences, true, &SequenceStep::sample));
  }
  // This follows from the plan alone, so ranks that share collectives pick the same graph.
  const auto graphs = all_decode ? graphs_.lower_bound({drafts, peers.most_rows}) : graphs_.end();
  const bool replay = graphs != graphs_.end();

  StepBuffers& buffers = buffers_[launched_ % kStepsInFlight];
  Await(*buffers.done, world_);
  const Watchdog::Scope watched(watchdog_);
  buffers.begun->Record();
  InputLayout layout = Upload(mine, replay ? graphs->first : GraphSize(), buffers);
  buffers.shape = ShapeOf(mine, layout);
  if (replay) {
    const auto& by_sampling = std::prev(graphs->second.upper_bound(plan.lora))->second;
    (sampling_needs ? by_sampling.back() : by_sampling.front())->Launch();
    ++graph_steps_;
  } else {
    pass_.Run({std::move(layout), plan.lora, peers, most_sampling, mine.top_logprobs});
  }
  if (topology_.tp_rank() == 0) pass_.outputs().CopyTo(buffers.outputs, buffers.shape, pass_.backend().device());
  buffers.done->Record();
  ++launched_;
}

GroupResult StepRunner::Collect() {
  MOIETY_CHECK(collected_ < launched_ && launched_ - collected_ <= kStepsInFlight);
  const StepBuffers& buffers = buffers_[collected_++ % kStepsInFlight];
  // With no other step queued, the device idles until this thread wakes, so it polls more often.
  Await(*buffers.done, world_, collected_ == launched_ ? Backoff(std::chrono::microseconds(10)) : Backoff());
  GroupResult result = buffers.outputs.Read(buffers.shape);
  result.device_seconds = buffers.done->SecondsSince(*buffers.begun);
  return result;
}

}  // namespace moiety
