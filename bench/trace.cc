// Submits the requests, and appends each output to its request's trace until all have finished.
#include "bench/trace.h"

#include <future>

namespace moiety {
namespace {

template <typename T>
void Append(std::vector<T>& to, const std::vector<T>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

}  // namespace

StatusOr<std::vector<Trace>> TraceRequests(Engine& engine, std::vector<Request> requests) {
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
    trace.times.resize(trace.tokens.size(), std::chrono::steady_clock::now());
    status.Update(output.error);
    if (output.last && --unfinished == 0) finished->set_value();
  };
  RETURN_IF_ERROR(engine.Submit(std::move(requests), sink).status());
  finished->get_future().wait();
  RETURN_IF_ERROR(status);
  return traces;
}

}  // namespace moiety
