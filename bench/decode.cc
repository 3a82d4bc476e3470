#include "bench/decode.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <chrono>

#include "kernels/noise.h"

namespace moiety {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kSettlingSteps = 4;

double Seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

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
  if (window.steps < 1)
    return Invalid("the whole batch never decodes at once; raise --output-len, --routed-len or --max-num-seqs");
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

}  // namespace

StatusOr<DecodeFigures> MeasureDecode(Engine& engine, const DecodeWorkload& workload) {
  const std::vector<Request> requests = MakeRequests(workload, engine.limits().vocab_size);
  // Returning routes costs time, so a first run returns them, and warms up. The timed run must repeat its tokens.
  std::vector<Request> with_routes = requests;
  const int routed_len =
      std::min(workload.routed_len > 0 ? workload.routed_len : workload.output_len, workload.output_len);
  for (Request& request : with_routes) {
    request.return_routed_experts = engine.limits().moe_layers > 0;
    request.max_tokens = routed_len;
  }
  // The first use of an adapter waits for its slot, which would shift the steps.
  std::vector<Request> loading =
      MakeRequests({static_cast<int>(workload.adapters.size()), 1, 1, workload.adapters}, engine.limits().vocab_size);
  RETURN_IF_ERROR(TraceRequests(engine, std::move(loading)).status());
  ASSIGN_OR_RETURN(const std::vector<Trace> routed, TraceRequests(engine, std::move(with_routes)));
  const Clock::time_point start = Clock::now();
  ASSIGN_OR_RETURN(const std::vector<Trace> timed, TraceRequests(engine, requests));
  ASSIGN_OR_RETURN(const Window window, FindWindow(timed, workload.output_len));
  ASSIGN_OR_RETURN(const Window routed_window, FindWindow(timed, routed_len));
  for (size_t request = 0; request < timed.size(); ++request) {
    // Once a request of a shorter run has ended, the batches differ, and so may the rounding.
    const int64_t alike = routed_len < workload.output_len ? window.first[request] + routed_window.steps : routed_len;
    const std::vector<int32_t>& tokens = routed[request].tokens;
    if (!std::equal(tokens.begin(), tokens.begin() + alike, timed[request].tokens.begin())) {
      return absl::InternalError("two runs of the same seeded requests gave different tokens");
    }
  }

  const auto steps = static_cast<double>(window.steps);
  const auto times = timed.front().times.begin() + window.first.front() - 1;
  DecodeFigures figures{
      .step_seconds = Seconds(times[window.steps] - times[0]) / steps,
      .distinct_experts = DistinctExperts(routed, routed_window, workload.input_len, engine.limits())};
  double prefill_seconds = 0;
  for (size_t request = 0; request < timed.size(); ++request) {
    figures.context_tokens += static_cast<double>(workload.input_len + window.first[request]) + (steps - 1) / 2;
    prefill_seconds = std::max(prefill_seconds, Seconds(timed[request].times.front() - start));
  }
  figures.prefill_tokens_per_second = workload.batch_size * workload.input_len / prefill_seconds;
  ASSIGN_OR_RETURN(figures.gaps, CheckOutputs(engine, requests, timed));
  return figures;
}

}  // namespace moiety
