// What suffix drafts cost a decode step when none is accepted. The batch is a rollout's: groups of samples that share a
// prompt of random tokens. One set of weights and graphs serves a new scheduler for each way of drafting.
#include <absl/strings/str_format.h>

#include <algorithm>
#include <chrono>

#include "bench/kinds.h"
#include "core/log.h"
#include "kernels/noise.h"
#include "runtime/engine/step_loop.h"
#include "runtime/options/drafts.h"
#include "runtime/worker/worker.h"

namespace moiety {
namespace {

constexpr int kGroupSize = 8;
constexpr int kUntimedSteps = 2;

// Means over the timed steps.
struct StepCost {
  double seconds = 0;  // By the host's clock, so with the device's idle time.
  double device_seconds = 0;
  double rows = 0;
  double tokens = 0;
};

StatusOr<StepCost> TimeSteps(const BenchOptions& bench, int batch_size, const EngineLimits& limits,
                             Executor& executor) {
  StepLoop loop(limits, /*prefix_caching=*/true, executor, [](const EngineStatus&) {});
  Scheduler& scheduler = loop.scheduler();
  Status error;
  const auto sink = std::make_shared<OutputSink>([&error](const Output& output) { error.Update(output.error); });
  for (int first = 0; first < batch_size; first += kGroupSize) {
    Request request = {.seed = first, .n = std::min(kGroupSize, batch_size - first), .ignore_eos = true};
    for (int position = 0; position < bench.input_len; ++position) {
      request.prompt_token_ids.push_back(
          static_cast<int32_t>(RandomBits(MixBits(first), position) % limits.vocab_size));
    }
    scheduler.Add({1, first}, request, sink, Validate(request, limits));
  }

  const EngineCounters& counters = scheduler.counters();
  const auto whole = [&] { return scheduler.unfinished_samples() == batch_size && counters.preemptions == 0; };
  const auto finish_steps = [&](int count) {
    const auto finished = [&] { return counters.steps - scheduler.steps_in_flight(); };
    for (const int64_t goal = finished() + count; whole() && finished() < goal;) loop.Advance();
  };
  while (whole() && scheduler.running_samples() < batch_size) loop.Advance();
  finish_steps(kStepsInFlight + kUntimedSteps);
  const EngineCounters before = counters;
  const auto start = std::chrono::steady_clock::now();
  finish_steps(bench.output_len);
  const double steps = bench.output_len;
  const StepCost cost = {
      .seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / steps,
      .device_seconds = (counters.device_seconds - before.device_seconds) / steps,
      .rows = batch_size + static_cast<double>(counters.draft_tokens - before.draft_tokens) / steps,
      .tokens = static_cast<double>(counters.generated_tokens - before.generated_tokens) / steps};
  const bool decoded = whole() && counters.prefill_chunks == before.prefill_chunks;
  loop.FinishSteps();
  RETURN_IF_ERROR(error);
  if (!decoded) {
    return Invalid("a batch of ", batch_size, " does not decode at once for ", bench.output_len,
                   " steps; it needs a larger --max-num-seqs, --max-model-len or KV cache");
  }
  return cost;
}

// Off; as the scheduler chooses; and forced, with 1 and with the most drafts for each sequence.
std::vector<std::pair<std::string, EngineLimits>> WaysToDraft(EngineLimits limits, int batch_size) {
  EngineLimits off = limits;
  off.draft_tokens = 0;
  off.suffix_drafts = false;
  std::vector<std::pair<std::string, EngineLimits>> ways = {{"off", off}, {"on", limits}};
  const int most = std::min(limits.draft_tokens, limits.most_decode_rows() * limits.groups / batch_size - 1);
  limits.min_draft_probability = 0;
  for (int drafts = 1; drafts <= most; drafts = std::max(drafts + 1, most)) {
    limits.draft_tokens = drafts;
    ways.emplace_back(absl::StrCat("forced_", drafts), limits);
  }
  return ways;
}

StatusOr<Json> MeasureRuns(const BenchOptions& bench, Worker& worker) {
  const std::unique_ptr<Executor> executor = worker.Lead();
  Json runs = Json::array();
  for (const int batch_size : bench.batch_sizes) {
    double plain_seconds = 0;
    for (const auto& [name, limits] : WaysToDraft(worker.limits(), batch_size)) {
      ASSIGN_OR_RETURN(const StepCost cost, TimeSteps(bench, batch_size, limits, *executor));
      if (!limits.suffix_drafts) plain_seconds = cost.seconds;
      LogInfo(absl::StrFormat("batch %d, drafts %s: %.1f rows, %.3f ms a step (%.3f on the device), %.3f times off",
                              batch_size, name, cost.rows, cost.seconds * 1e3, cost.device_seconds * 1e3,
                              cost.seconds / plain_seconds));
      runs.push_back({{"batch_size", batch_size},
                      {"drafts", name},
                      {"rows", cost.rows},
                      {"tokens", cost.tokens},
                      {"step_seconds", cost.seconds},
                      {"device_seconds", cost.device_seconds},
                      {"of_off", cost.seconds / plain_seconds}});
    }
  }
  return Json{{"device", worker.backend().device().name()}, {"runs", std::move(runs)}};
}

}  // namespace

StatusOr<Json> BenchDrafts(const BenchOptions& bench, const EngineOptions& options, World& world) {
  if (options.suffix_tokens == 0) return Invalid("`moiety bench drafts` needs the method \"suffix\", with some tokens");
  EngineOptions drafting = options;
  drafting.suffix_tokens = options.suffix_tokens.value_or(kUsualSuffixTokens);
  ASSIGN_OR_RETURN(const std::unique_ptr<Worker> worker, Worker::Load(drafting, world));
  RETURN_IF_ERROR(worker->Start());
  if (world.rank() == 0) return MeasureRuns(bench, *worker);
  worker->Follow();
  return Json();
}

}  // namespace moiety
