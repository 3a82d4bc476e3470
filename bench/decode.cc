#include "bench/decode.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <future>

#include "kernels/noise.h"

namespace moiety {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kSettlingSteps = 4;
constexpr int kRescoredRequests = 4;
// BF16 rounding gives a few hundredths; unrelated log-probabilities differ by about 1.
constexpr double kLargestMeanGap = 0.1;

// All of one request's outputs.
struct Trace {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  std::vector<float> prompt_logprobs;
  std::vector<int32_t> routes;
  std::vector<Clock::time_point> times;  // Of each token.
};

template <typename T>
void Append(std::vector<T>& to, const std::vector<T>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

double Seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

StatusOr<std::vector<Trace>> Generate(Engine& engine, std::vector<Request> requests) {
  // Each run starts from an empty prefix cache, so that runs of one workload take the same steps.
  RETURN_IF_ERROR(engine.Call([](StepContext& context) {
    context.BaseChanged(context.base_version(), RunningPolicy::kAbort);
    return OkStatus();
  }));
  std::vector<Trace> traces(requests.size());
  size_t unfinished = requests.size();
  Status status;
  const auto finished = std::make_shared<std::promise<void>>();
  const auto sink = [&, finished](const Output& output) {
    Trace& trace = traces[output.request];
    Append(trace.tokens, output.token_ids);
    Append(trace.logprobs, output.logprobs);
    Append(trace.prompt_logprobs, output.prompt_logprobs);
    Append(trace.routes, output.routed_experts);
    trace.times.resize(trace.tokens.size(), Clock::now());
    status.Update(output.error);
    if (output.last && --unfinished == 0) finished->set_value();
  };
  RETURN_IF_ERROR(engine.Submit(std::move(requests), sink).status());
  finished->get_future().wait();
  RETURN_IF_ERROR(status);
  return traces;
}

std::vector<Request> MakeRequests(const DecodeWorkload& workload, int vocab_size) {
  std::vector<Request> requests;
  for (int index = 0; index < workload.batch_size; ++index) {
    Request& request = requests.emplace_back(Request{.adapter = workload.adapters[index % workload.adapters.size()],
                                                     .max_tokens = workload.output_len,
                                                     .seed = index,
                                                     .ignore_eos = true,
                                                     .stream = true});
    for (int position = 0; position < workload.input_len; ++position) {
      request.prompt_token_ids.push_back(static_cast<int32_t>(RandomBits(MixBits(index), position) % vocab_size));
    }
  }
  return requests;
}

// The steps in which every request decodes. Step s of them makes token first[request] + s.
struct Window {
  std::vector<int64_t> first;
  int64_t steps = 0;
};

StatusOr<Window> FindWindow(const std::vector<Trace>& traces, int output_len) {
  // A step's outputs come together, so a request's token count when the last one starts tells its lead in steps.
  const auto started =
      std::ranges::max(traces, {}, [](const Trace& trace) { return trace.times.front(); }).times.front();
  Window window{.steps = output_len};
  for (const Trace& trace : traces) {
    window.first.push_back(std::ranges::upper_bound(trace.times, started) - trace.times.begin() + kSettlingSteps);
    window.steps = std::min(window.steps, output_len - window.first.back());
  }
  if (window.steps < 1) return Invalid("the whole batch never decodes at once; raise --output-len or --max-num-seqs");
  return window;
}

double DistinctExperts(const std::vector<Trace>& traces, const Window& window, int input_len,
                       const EngineLimits& limits) {
  int64_t total = 0;
  absl::flat_hash_set<int32_t> chosen;
  for (int64_t step = 0; step < window.steps; ++step) {
    for (int layer = 0; layer < limits.moe_layers; ++layer) {
      chosen.clear();
      for (size_t request = 0; request < traces.size(); ++request) {
        const int64_t row = input_len + window.first[request] + step - 1;
        const auto routes = traces[request].routes.begin() + (row * limits.moe_layers + layer) * limits.top_k;
        chosen.insert(routes, routes + limits.top_k);
      }
      total += std::ssize(chosen);
    }
  }
  return static_cast<double>(total) / static_cast<double>(window.steps * std::max(limits.moe_layers, 1));
}

StatusOr<double> MeanLogprobGap(Engine& engine, std::vector<Request> requests, const std::vector<Trace>& timed) {
  requests.resize(std::min<size_t>(requests.size(), kRescoredRequests));
  for (size_t index = 0; index < requests.size(); ++index) {
    Append(requests[index].prompt_token_ids, timed[index].tokens);
    requests[index].max_tokens = 1;
    requests[index].prompt_logprobs = 0;
  }
  ASSIGN_OR_RETURN(const std::vector<Trace> scored, Generate(engine, std::move(requests)));
  double sum = 0;
  for (size_t index = 0; index < scored.size(); ++index) {
    auto score = scored[index].prompt_logprobs.end() - std::ssize(timed[index].logprobs);
    for (const float logprob : timed[index].logprobs) sum += std::abs(logprob - *score++);
  }
  const double gap = sum / static_cast<double>(scored.size() * timed.front().logprobs.size());
  if (gap <= kLargestMeanGap) return gap;
  return absl::InternalError(
      absl::StrCat("decode and prefill disagree: their log-probabilities differ by ", gap, " on average"));
}

}  // namespace

StatusOr<DecodeFigures> MeasureDecode(Engine& engine, const DecodeWorkload& workload) {
  const std::vector<Request> requests = MakeRequests(workload, engine.limits().vocab_size);
  // Returning routes costs time, so a first run returns them, and warms up. The timed run must repeat its tokens.
  std::vector<Request> with_routes = requests;
  for (Request& request : with_routes) request.return_routed_experts = engine.limits().moe_layers > 0;
  // The first use of an adapter waits for its slot, which would shift the steps.
  std::vector<Request> loading =
      MakeRequests({static_cast<int>(workload.adapters.size()), 1, 1, workload.adapters}, engine.limits().vocab_size);
  RETURN_IF_ERROR(Generate(engine, std::move(loading)).status());
  ASSIGN_OR_RETURN(const std::vector<Trace> routed, Generate(engine, std::move(with_routes)));
  const Clock::time_point start = Clock::now();
  ASSIGN_OR_RETURN(const std::vector<Trace> timed, Generate(engine, requests));
  if (!std::ranges::equal(routed, timed, {}, &Trace::tokens, &Trace::tokens)) {
    return absl::InternalError("two runs of the same seeded requests gave different tokens");
  }

  ASSIGN_OR_RETURN(const Window window, FindWindow(timed, workload.output_len));
  const auto steps = static_cast<double>(window.steps);
  const auto times = timed.front().times.begin() + window.first.front() - 1;
  DecodeFigures figures{.step_seconds = Seconds(times[window.steps] - times[0]) / steps,
                        .distinct_experts = DistinctExperts(routed, window, workload.input_len, engine.limits())};
  double prefill_seconds = 0;
  for (size_t request = 0; request < timed.size(); ++request) {
    figures.context_tokens += static_cast<double>(workload.input_len + window.first[request]) + (steps - 1) / 2;
    prefill_seconds = std::max(prefill_seconds, Seconds(timed[request].times.front() - start));
  }
  figures.prefill_tokens_per_second = workload.batch_size * workload.input_len / prefill_seconds;
  ASSIGN_OR_RETURN(figures.mean_logprob_gap, MeanLogprobGap(engine, requests, timed));
  return figures;
}

}  // namespace moiety
