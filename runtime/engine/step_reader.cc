#include "runtime/engine/step_reader.h"

#include <algorithm>

#include "kernels/noise.h"

namespace moiety {
namespace {

template <typename T>
std::span<const T> Rows(const std::vector<T>& values, size_t first, size_t rows, size_t width) {
  MOIETY_CHECK((first + rows) * width <= values.size(), "a step returned less than its plan asked for");
  return std::span(values).subspan(first * width, rows * width);
}

}  // namespace

StepReader::StepReader(const GroupPlan& plan, const GroupResult& result, int route_width)
    : result_(result), top_width_(plan.top_logprobs), route_width_(plan.return_routes ? route_width : 0) {}

SequenceResult StepReader::Next(const SequenceStep& step) {
  SequenceResult part;
  if (step.sample) {
    const size_t count = result_.counts.empty() ? 1 : Rows(result_.counts, sampled_++, 1, 1)[0];
    part.tokens = Rows(result_.tokens, tokens_, count, 1);
    part.logprobs = Rows(result_.logprobs, tokens_, count, 1);
    tokens_ += count;
    const size_t alternatives = count * step.sampling.alternatives;
    part.alternative_tokens = Rows(result_.alternative_tokens, alternatives_, alternatives, 1);
    part.alternative_logprobs = Rows(result_.alternative_logprobs, alternatives_, alternatives, 1);
    alternatives_ += alternatives;
  }
  if (step.scored_rows > 0) {
    part.scores = Rows(result_.scores, scored_, step.scored_rows, 1);
    part.top_width = static_cast<int>(top_width_);
    part.top_tokens = Rows(result_.top_tokens, scored_, step.scored_rows, top_width_);
    part.top_logprobs = Rows(result_.top_logprobs, scored_, step.scored_rows, top_width_);
    scored_ += step.scored_rows;
  }
  part.routes = Rows(result_.routes, rows_, step.rows, route_width_);
  rows_ += step.rows;
  return part;
}

void RecordScores(Sequence& sequence, const SequenceStep& step, const SequenceResult& result) {
  const Job& job = *sequence.job;
  PromptScores& scores = *sequence.scores;
  const size_t width = job.request.prompt_logprobs.value_or(0);
  const size_t rows = job.prompt_length() - 1;
  scores.logprobs.resize(rows);
  scores.top_tokens.resize(rows * width);
  scores.top_logprobs.resize(rows * width);
  for (size_t row = 0; row < result.scores.size(); ++row) {
    const size_t position = step.position + row;
    scores.logprobs[position] = result.scores[row];
    std::copy_n(result.top_tokens.data() + row * result.top_width, width, scores.top_tokens.data() + position * width);
    std::copy_n(result.top_logprobs.data() + row * result.top_width, width,
                scores.top_logprobs.data() + position * width);
  }
  if (step.sample) scores.scorer = nullptr;
}

void RecordRoutes(Sequence& sequence, const SequenceStep& step, const SequenceResult& result) {
  const int end = step.position + step.rows;
  if (end <= sequence.routed) return;
  const auto fresh = result.routes.last(result.routes.size() / step.rows * (end - sequence.routed));
  sequence.output.routed_experts.insert(sequence.output.routed_experts.end(), fresh.begin(), fresh.end());
  sequence.routed = end;
}

void RecordPrefillVersions(Sequence& sequence, const Versions& versions) {
  std::vector<Versions>& recorded = sequence.prefill_versions;
  if (recorded.empty() || recorded.back() != versions) recorded.push_back(versions);
}

void RecordPrefill(Sequence& sequence) {
  Output& output = sequence.output;
  const int number = sequence.length() - sequence.job->prompt_length();
  if (const std::shared_ptr<PromptScores> scores = std::move(sequence.scores)) {
    output.prompt_logprobs = scores->logprobs;
    output.prompt_top_token_ids = scores->top_tokens;
    output.prompt_top_logprobs = scores->top_logprobs;
  }
  for (const Versions& earlier : sequence.prefill_versions) AppendSpan(output.versions, {number, number, earlier});
  sequence.prefill_versions.clear();
}

void RecordToken(Sequence& sequence, const SequenceResult& result, size_t index, const Versions& versions) {
  RecordPrefill(sequence);
  Output& output = sequence.output;
  const int number = sequence.length() - sequence.job->prompt_length();
  const int32_t token = result.tokens[index];
  sequence.sampling.seed = SeedAfter(sequence.sampling.seed, sequence.length(), token);
  sequence.tokens.push_back(token);
  output.token_ids.push_back(token);
  output.logprobs.push_back(result.logprobs[index]);
  const size_t width = sequence.sampling.alternatives;
  std::ranges::copy(result.alternative_tokens.subspan(index * width, width), std::back_inserter(output.top_token_ids));
  std::ranges::copy(result.alternative_logprobs.subspan(index * width, width), std::back_inserter(output.top_logprobs));
  AppendSpan(output.versions, {number, number + 1, versions});
}

}  // namespace moiety
