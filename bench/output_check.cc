#include "bench/output_check.h"

#include <algorithm>
#include <cmath>

namespace moiety {
namespace {

constexpr size_t kCheckedRequests = 4;
// BF16 rounding gives a few hundredths, and unrelated log-probabilities differ by about 1.
constexpr double kLargestGap = 0.1;
constexpr double kLargestShareOfSwap = 0.5;

Status SwapLocalExperts(const ParameterTable& table, Device& device) {
  std::vector<std::pair<View, View>> pairs;
  int64_t largest = 0;
  for (int index = 0; index < std::ssize(table.parameters()); ++index) {
    for (int expert = 0; expert + 1 < table.parameters()[index].experts; expert += 2) {
      const std::vector<Region> even = table.Regions(index, expert);
      const std::vector<Region> odd = table.Regions(index, expert + 1);
      for (size_t copy = 0; copy < std::min(even.size(), odd.size()); ++copy) {
        pairs.emplace_back(even[copy].live, odd[copy].live);
        largest = std::max(largest, even[copy].live.bytes());
      }
    }
  }
  if (pairs.empty()) return OkStatus();
  RETURN_IF_ERROR(device.Synchronize());
  ASSIGN_OR_RETURN(const Buffer spare, device.Allocate(largest, MemoryTag::kScratch));
  for (const auto& [even, odd] : pairs) {
    const View held = View::Dense(spare.get(), even.dtype, even.rows, even.cols);
    RETURN_IF_ERROR(device.Transfer(even, held));
    RETURN_IF_ERROR(device.Transfer(odd, even));
    RETURN_IF_ERROR(device.Transfer(held, odd));
  }
  return OkStatus();
}

// The log-probabilities that each request's last `count` prompt tokens get, end to end.
StatusOr<std::vector<float>> ScoreEnds(Engine& engine, const std::vector<Request>& requests, int64_t count) {
  ASSIGN_OR_RETURN(const std::vector<Trace> traces, TraceRequests(engine, requests));
  std::vector<float> scores;
  for (const Trace& trace : traces) {
    scores.insert(scores.end(), trace.prompt_logprobs.end() - count, trace.prompt_logprobs.end());
  }
  return scores;
}

double MeanGap(const std::vector<float>& first, const std::vector<float>& second) {
  double sum = 0;
  for (size_t i = 0; i < first.size(); ++i) sum += std::abs(first[i] - second[i]);
  return sum / static_cast<double>(first.size());
}

}  // namespace

void AddSwapExperts(Worker& worker) {
  worker.commands().Add(
      kSwapExperts, [&worker](NoRequest) { return SwapLocalExperts(worker.parameters(), worker.backend().device()); });
}

Status SwapExperts(Engine& engine) {
  return engine.Call([](StepContext& context) { return context.executor().Call(kSwapExperts); });
}

StatusOr<LogprobGaps> CheckOutputs(Engine& engine, std::vector<Request> requests, const std::vector<Trace>& decoded) {
  requests.resize(std::min(requests.size(), kCheckedRequests));
  std::vector<float> logprobs;
  for (size_t index = 0; index < requests.size(); ++index) {
    std::vector<int32_t>& prompt = requests[index].prompt_token_ids;
    prompt.insert(prompt.end(), decoded[index].tokens.begin(), decoded[index].tokens.end());
    requests[index].max_tokens = 1;
    requests[index].prompt_logprobs = 0;
    logprobs.insert(logprobs.end(), decoded[index].logprobs.begin(), decoded[index].logprobs.end());
  }
  const int64_t count = std::ssize(decoded.front().tokens);
  ASSIGN_OR_RETURN(const std::vector<float> scores, ScoreEnds(engine, requests, count));
  RETURN_IF_ERROR(SwapExperts(engine));
  ASSIGN_OR_RETURN(const std::vector<float> swapped, ScoreEnds(engine, requests, count));
  RETURN_IF_ERROR(SwapExperts(engine));

  const LogprobGaps gaps = {MeanGap(logprobs, scores), MeanGap(swapped, scores)};
  const double limit = gaps.with_swapped_experts > 0
                           ? std::min(kLargestGap, kLargestShareOfSwap * gaps.with_swapped_experts)
                           : kLargestGap;
  if (gaps.as_prompt <= limit) return gaps;
  return absl::InternalError(absl::StrCat("decode and prefill disagree: their log-probabilities differ by ",
                                          gaps.as_prompt, " on average, and swapping the experts moves them by ",
                                          gaps.with_swapped_experts));
}

}  // namespace moiety
