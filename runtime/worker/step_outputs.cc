#include "runtime/worker/step_outputs.h"

#include <algorithm>

namespace moiety {
namespace {

template <typename T>
std::vector<T> FirstValues(const View& view, int64_t count) {
  return {view.as<T>(), view.as<T>() + count};
}

template <typename T>
void AppendRow(const View& matrix, int64_t row, int64_t count, std::vector<T>& values) {
  const T* first = matrix.Rows(row, 1).as<T>();
  values.insert(values.end(), first, first + count);
}

}  // namespace

void StepOutputs::Plan(const EngineLimits& limits, Arena& arena) {
  const int64_t rows = limits.max_num_batched_tokens;
  const int64_t most_tokens = limits.most_decode_rows();
  arena.Plan(samples, DType::kI32, 3, most_tokens);
  arena.Plan(alternative_tokens, DType::kI32, most_tokens, kMaxTopLogprobs);
  arena.Plan(alternative_logprobs, DType::kF32, most_tokens, kMaxTopLogprobs);
  arena.Plan(scores, DType::kF32, rows, 1);
  arena.Plan(top_tokens, DType::kI32, rows, kMaxTopLogprobs);
  arena.Plan(top_logprobs, DType::kF32, rows, kMaxTopLogprobs);
  arena.Plan(routes, DType::kI32, rows, int64_t{limits.moe_layers} * limits.top_k);
}

void StepOutputs::CopyTo(const StepOutputs& host, const OutputShape& shape, Device& device) const {
  const auto copy = [&device](const View& from, const View& to, int64_t count) {
    if (count > 0) device.Copy(from.Shaped(1, count), to.Shaped(1, count));
  };
  copy(samples, host.samples, shape.sampled.empty() ? 0 : samples.elements());
  if (const int width = shape.alternatives.empty() ? 0 : std::ranges::max(shape.alternatives); width > 0) {
    device.Copy(alternative_tokens.Cols(0, width), host.alternative_tokens.Cols(0, width));
    device.Copy(alternative_logprobs.Cols(0, width), host.alternative_logprobs.Cols(0, width));
  }
  copy(scores, host.scores, shape.scored_rows);
  copy(top_tokens, host.top_tokens, shape.scored_rows * shape.top_logprobs);
  copy(top_logprobs, host.top_logprobs, shape.scored_rows * shape.top_logprobs);
  copy(routes, host.routes, shape.route_rows * routes.cols);
}

GroupResult StepOutputs::Read(const OutputShape& shape) const {
  GroupResult result{.scores = FirstValues<float>(scores, shape.scored_rows),
                     .top_tokens = FirstValues<int32_t>(top_tokens, shape.scored_rows * shape.top_logprobs),
                     .top_logprobs = FirstValues<float>(top_logprobs, shape.scored_rows * shape.top_logprobs),
                     .routes = FirstValues<int32_t>(routes, shape.route_rows * routes.cols)};
  for (size_t i = 0; i < shape.sampled.size(); ++i) {
    const int32_t first = shape.sampled[i];
    const int count = shape.counted ? result.counts.emplace_back(counts()[first]) : 1;
    for (int place = first; place < first + count; ++place) {
      result.tokens.push_back(tokens()[place]);
      result.logprobs.push_back(logprobs()[place]);
      if (shape.alternatives[i] == 0) continue;
      AppendRow(alternative_tokens, place, shape.alternatives[i], result.alternative_tokens);
      AppendRow(alternative_logprobs, place, shape.alternatives[i], result.alternative_logprobs);
    }
  }
  return result;
}

}  // namespace moiety
