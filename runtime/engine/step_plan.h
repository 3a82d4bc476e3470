// The plan of one step, which the scheduler sends to every rank, and the result that comes back. A row is one token
// position that the step computes.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/sampling_args.h"
#include "lora/target.h"

namespace moiety {

// In GroupPlan::tokens, stands for the token that the sequence sampled last. The scheduler plans a step before the
// previous one has returned, so only the device knows that token.
inline constexpr int32_t kLastSampled = -1;

// One sequence's rows in a step.
struct SequenceStep {
  int32_t sequence_index = 0;  // Its row in the device's tables; below max_num_seqs.
  int32_t position = 0;        // Of the first row.
  int32_t rows = 1;
  int32_t adapter_slot = -1;  // -1 for the base model.
  int32_t scored_rows = 0;    // This many rows from the first are scored against GroupPlan::targets.
  bool sample = false;        // Draw the next token from the last row.
  // The next three matter only with drafting. If the step verifies, its rows are the last sampled token and that
  // token's drafts. Suffix drafts are in GroupPlan::tokens. A head's are on the device, and `position` is then a lower
  // bound, since only the device knows how many drafts it has accepted.
  bool verifies = false;
  int32_t limit = 0;       // No position from here on is computed.
  int32_t next_token = 0;  // The token after the last row, for the draft head, if the step does not sample it.
  SamplingParams sampling;
};

// Sets one entry of a sequence's page table.
struct PageUpdate {
  int32_t pool = 0;
  int32_t sequence_index = 0;
  int32_t index = 0;  // The page holds positions from index * the pool's page_tokens.
  int32_t page = 0;
};

// Replaces the device's set of the tokens that a sequence has seen, which the repetition penalty reads. It is sent at
// admission, and from then on the sampler adds each token that it draws.
struct SeenTokens {
  int32_t sequence_index = 0;
  std::vector<int32_t> tokens;
};

// Replaces a sequence's rows of SampleArgs::biases and SampleArgs::counts. It too is sent at admission.
struct LogitAdjustments {
  int32_t sequence_index = 0;
  std::vector<TokenBias> biases;  // Then the bans.
  bool counted = false;           // Whether it has a presence or frequency penalty.
  std::vector<int32_t> counts;    // Pairs of a token that it has generated, and how often.
};

// One data-parallel group's part of a step.
struct GroupPlan {
  std::vector<SequenceStep> sequences;  // Those that verify a head's drafts, then other decodes, then prefills.
  std::vector<int32_t> tokens;          // One per row.
  std::vector<int32_t> targets;         // One per scored row: the token that follows it.
  std::vector<PageUpdate> pages;        // Changes to the page tables; no entry appears twice.
  std::vector<SeenTokens> seen;
  int32_t top_logprobs = 0;  // Alternatives for every scored row.
  bool return_routes = false;
  std::vector<LogitAdjustments> adjustments;
};

struct StepPlan {
  std::vector<GroupPlan> groups;        // One per data-parallel group; some may be empty.
  LoraStages lora = LoraStages::kNone;  // The parts of the model that any adapter of the step targets.
};

struct GroupResult {
  std::vector<int32_t> tokens;  // Of the sequences that sampled, in order; kNoToken for NaN or infinite logits.
  std::vector<int32_t> counts;  // With drafting, how many tokens each of them got. Otherwise empty: each got one.
  std::vector<float> logprobs;
  std::vector<float> scores;        // One per scored row.
  std::vector<int32_t> top_tokens;  // [scored rows, top_logprobs]
  std::vector<float> top_logprobs;
  std::vector<int32_t> routes;  // If asked for: logical ids, [rows, MoE layers, top_k].
  double device_seconds = 0;    // How long the step kept the device of the group's first rank busy.
  // For each of `tokens` in turn, as many as its sequence's SamplingParams::alternatives.
  std::vector<int32_t> alternative_tokens;
  std::vector<float> alternative_logprobs;
};

struct StepResult {
  std::vector<GroupResult> groups;
};

}  // namespace moiety
