// What a user asks for, and what comes back.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/status.h"
#include "kernels/sampling_args.h"
#include "runtime/options/options.h"

namespace moiety {

inline constexpr int kMaxSamples = 4096;  // Of one prompt.
inline constexpr int kMaxStopTokens = 1024;
inline constexpr int kMaxIdBytes = 1024;

struct Request {
  std::string id;  // For Engine::Abort; need not be unique.
  std::vector<int32_t> prompt_token_ids;
  std::string adapter;            // Empty for the base model.
  std::optional<int> max_tokens;  // Default: the rest of the context.
  float temperature = 1;
  float top_p = 1;
  int top_k = 0;  // 0 or -1 is off.
  float min_p = 0;
  float repetition_penalty = 1;
  std::optional<uint64_t> seed;
  int n = 1;
  std::vector<int32_t> stop_token_ids;
  bool ignore_eos = false;
  std::optional<int> prompt_logprobs;  // Score the prompt, with this many top alternatives.
  LogprobsMode logprobs_mode = LogprobsMode::kProcessed;
  bool return_routed_experts = false;
  bool stream = false;  // An output for every token, rather than one for every sample.
};

enum class FinishReason : uint8_t { kNone, kStop, kLength, kAbort };

// The weights that computed a token.
struct Versions {
  int64_t base = 0;
  std::optional<int64_t> adapter;

  bool operator==(const Versions&) const = default;
};

// Over a sample's generated tokens; `end` is exclusive.
struct VersionSpan {
  int start = 0;
  int end = 0;
  Versions versions;
};

// What one sample has gained since its previous output.
struct Output {
  int request = 0;    // Position among the requests that were submitted together.
  int index = 0;      // Which of its samples.
  Status error;       // The whole request failed.
  bool last = false;  // Of the whole request.

  std::vector<int32_t> token_ids;
  std::vector<float> logprobs;
  std::vector<VersionSpan> versions;
  std::vector<int32_t> routed_experts;  // [tokens, MoE layers, top_k]
  FinishReason finish_reason = FinishReason::kNone;

  // With a sample's first token. The prompt's first token has no row.
  std::vector<float> prompt_logprobs;
  std::vector<int32_t> prompt_top_token_ids;  // [prompt - 1, Request::prompt_logprobs]
  std::vector<float> prompt_top_logprobs;
  int cached_tokens = 0;
};

// Called on the step thread, so it must not wait.
using OutputSink = std::function<void(Output)>;

// Everything but whether the adapter exists.
Status Validate(const Request& request, const EngineLimits& limits);

// "stop", "length" or "abort"; "" for kNone.
const char* NameOf(FinishReason reason);
StatusOr<LogprobsMode> ParseLogprobsMode(const std::string& name);

}  // namespace moiety
