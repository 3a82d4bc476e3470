#include "runtime/server/backlog.h"

namespace moiety {
namespace {

int64_t BytesOf(const Output& output) {
  const size_t values = output.token_ids.size() + output.logprobs.size() + output.routed_experts.size() +
                        output.prompt_logprobs.size() +
                        2 * (output.prompt_top_logprobs.size() + output.top_logprobs.size());
  return static_cast<int64_t>(sizeof(Output) + 4 * values + output.error.message().size());
}

template <typename T>
void Extend(std::vector<T>& values, const std::vector<T>& more) {
  values.insert(values.end(), more.begin(), more.end());
}

void Join(Output& output, const Output& next) {
  Extend(output.token_ids, next.token_ids);
  Extend(output.logprobs, next.logprobs);
  Extend(output.top_token_ids, next.top_token_ids);
  Extend(output.top_logprobs, next.top_logprobs);
  Extend(output.routed_experts, next.routed_experts);
  for (const VersionSpan& span : next.versions) AppendSpan(output.versions, span);
  output.finish_reason = next.finish_reason;
}

}  // namespace

void Backlog::Add(Output output) {
  const std::pair sample(output.request, output.index);
  const auto found = by_sample_.find(sample);
  if (output.error.ok() && found != by_sample_.end()) {
    bytes_ -= BytesOf(*found->second);
    Join(*found->second, output);
    bytes_ += BytesOf(*found->second);
    return;
  }
  bytes_ += BytesOf(output);
  by_sample_[sample] = &outputs_.emplace_back(std::move(output));
}

std::vector<Output> Backlog::Take(int64_t bytes) {
  std::vector<Output> taken;
  for (const int64_t rest = bytes_ - bytes; !outputs_.empty() && bytes_ > rest; outputs_.pop_front()) {
    bytes_ -= BytesOf(outputs_.front());
    by_sample_.erase({outputs_.front().request, outputs_.front().index});
    taken.push_back(std::move(outputs_.front()));
  }
  return taken;
}

}  // namespace moiety
