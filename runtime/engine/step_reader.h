// Splits a data-parallel group's step result by sequence, and records each part in its sequence's next output.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/engine/job.h"
#include "runtime/engine/step_plan.h"

namespace moiety {

// One sequence's part of a GroupResult, whose memory it points into.
struct SequenceResult {
  std::span<const int32_t> tokens;  // Empty unless the step sampled for this sequence.
  std::span<const float> logprobs;
  std::span<const float> scores;
  int top_width = 0;  // Alternatives in each row below: the most that any request of the step asked for.
  std::span<const int32_t> top_tokens;
  std::span<const float> top_logprobs;
  std::span<const int32_t> routes;              // Empty unless some request of the step asked for routes.
  std::span<const int32_t> alternative_tokens;  // [tokens, SamplingParams::alternatives]
  std::span<const float> alternative_logprobs;
};

class StepReader {
 public:
  StepReader(const GroupPlan& plan, const GroupResult& result, int route_width);

  // Call it once for each of the plan's sequences, in the plan's order.
  SequenceResult Next(const SequenceStep& step);

 private:
  const GroupResult& result_;
  size_t top_width_;
  size_t route_width_;
  // How far the earlier calls have read.
  size_t rows_ = 0;
  size_t scored_ = 0;
  size_t sampled_ = 0;
  size_t tokens_ = 0;
  size_t alternatives_ = 0;
};

// A row that is computed again after a preemption overwrites its score.
void RecordScores(Sequence& sequence, const SequenceStep& step, const SequenceResult& result);
// A row that is computed again keeps the routes that it had, since those produced the sample's tokens.
void RecordRoutes(Sequence& sequence, const SequenceStep& step, const SequenceResult& result);
// Notes the weights of a prefill chunk. If they are not those of the next token, they get an empty span before it.
void RecordPrefillVersions(Sequence& sequence, const Versions& versions);
// Puts into the output the prompt's scores, if it is yet to get them, and the weights of the prefill chunks.
void RecordPrefill(Sequence& sequence);
// Records result.tokens[index].
void RecordToken(Sequence& sequence, const SequenceResult& result, size_t index, const Versions& versions);

}  // namespace moiety
