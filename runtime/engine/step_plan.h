// What the scheduler tells every rank about one step, and what comes back.
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "kernels/sampling_args.h"
#include "lora/target.h"

namespace moiety {

// In GroupPlan::tokens: whatever this sequence slot sampled last. The host may not know it yet.
inline constexpr int32_t kLastSampled = -1;

// One sequence's rows in a step.
struct SequenceStep {
  int32_t slot = 0;      // Below max_num_seqs, within its group.
  int32_t position = 0;  // Of the first row.
  int32_t rows = 1;
  int32_t adapter_slot = -1;
  int32_t scored_rows = 0;  // This many rows from the first are scored against GroupPlan::targets.
  bool sample = false;      // Draw the next token from the last row.
  // With drafting. The rows of a step that verifies are the last sampled token and its drafts. The device knows where
  // they start, which is at `position` or later.
  bool verifies = false;
  int32_t limit = 0;       // No position from here on is computed.
  int32_t next_token = 0;  // After the last row, unless it is sampled.
  SamplingParams sampling;
};

struct PageUpdate {
  int32_t pool = 0;
  int32_t slot = 0;
  int32_t index = 0;  // The page holds positions from index * the pool's page_tokens.
  int32_t page = 0;
};

// Resets a slot's record for the repetition penalty. Sampling then adds to it.
struct SeenTokens {
  int32_t slot = 0;
  std::vector<int32_t> tokens;

  static auto Fields(auto& self) { return std::tie(self.slot, self.tokens); }
};

struct GroupPlan {
  std::vector<SequenceStep> sequences;  // Those that verify first, then those of one row.
  std::vector<int32_t> tokens;          // One per row.
  std::vector<int32_t> targets;         // One per scored row: the token that follows it.
  std::vector<PageUpdate> pages;        // Changes to the page tables, no place twice.
  std::vector<SeenTokens> seen;
  int32_t top_logprobs = 0;  // Alternatives for every scored row.
  bool return_routes = false;

  static auto Fields(auto& self) {
    return std::tie(self.sequences, self.tokens, self.targets, self.pages, self.seen, self.top_logprobs,
                    self.return_routes);
  }
};

struct StepPlan {
  std::vector<GroupPlan> groups;  // One per data-parallel group; some may be empty.
  LoraStages lora = LoraStages::kNone;

  static auto Fields(auto& self) { return std::tie(self.groups, self.lora); }
};

struct GroupResult {
  std::vector<int32_t> tokens;  // Of each sampling sequence, in order; kNoToken if its logits were not numbers.
  std::vector<int32_t> counts;  // With drafting: how many of them each has. Otherwise each has one.
  std::vector<float> logprobs;
  std::vector<float> scores;        // One per scored row.
  std::vector<int32_t> top_tokens;  // [scored rows, top_logprobs]
  std::vector<float> top_logprobs;
  std::vector<int32_t> routes;  // If asked for: logical ids, [rows, MoE layers, top_k].
  double device_seconds = 0;    // How long the step kept the device of the group's first rank busy.

  static auto Fields(auto& self) {
    return std::tie(self.tokens, self.counts, self.logprobs, self.scores, self.top_tokens, self.top_logprobs,
                    self.routes, self.device_seconds);
  }
};

struct StepResult {
  std::vector<GroupResult> groups;
};

}  // namespace moiety
