// A generation request as the scheduler takes it, and the outputs that it gives back.
//
// GenerateRequest in engine.proto is the schema, and documents the fields. Every way into the engine, a gRPC call or a
// line of `moiety generate`, makes that message first and passes it to RequestsOf.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/status.h"
#include "kernels/sampling_args.h"
#include "runtime/options/options.h"

namespace moiety {

namespace v1 {
class GenerateRequest;
}

inline constexpr int kMaxSamples = 4096;  // The largest `n`.
inline constexpr int kMaxStopTokens = 1024;
inline constexpr int kMaxLogitBiases = 1024;
inline constexpr int kMaxIdBytes = 1024;

// One prompt, and how to continue it.
struct Request {
  std::string id;  // For Engine::Abort; need not be unique.
  std::vector<int32_t> prompt_token_ids;
  std::string adapter;            // Empty for the base model.
  std::optional<int> max_tokens;  // Default: the rest of the context. 0 only scores the prompt.
  SamplingParams sampling;        // The scheduler fills in each sample's seed, biases and bans.
  std::optional<uint64_t> seed;
  int n = 1;
  std::vector<int32_t> stop_token_ids;
  bool ignore_eos = false;
  std::optional<int> prompt_logprobs;  // Score the prompt, with this many top alternatives.
  bool return_routed_experts = false;
  bool stream = false;  // An output for every token, rather than one for every sample.
  int min_tokens = 0;
  int resumed_tokens = 0;             // How many of the prompt's last tokens count as generated.
  std::vector<TokenBias> logit_bias;  // By ascending token.
  std::string cache_salt;
  int64_t priority = 0;    // Lower goes first.
  uint64_t abort_key = 0;  // For Engine::AbortSamples; 0 is none.

  bool scores_only() const { return max_tokens == 0; }
};

// The tokens that min_tokens holds back: the request's stop tokens and the model's end tokens, ascending and distinct.
std::vector<int32_t> BannedTokens(const Request& request, const EngineLimits& limits);
// The most biases and bans that a request can have.
inline int64_t MostBiases(const EngineLimits& limits) {
  return kMaxLogitBiases + kMaxStopTokens + std::ssize(limits.eos_token_ids);
}

// Makes one request for each of the message's prompts. It refuses only faults that concern the whole message. The
// rest are left to Validate, so that a bad prompt fails alone.
StatusOr<std::vector<Request>> RequestsOf(const v1::GenerateRequest& message);

// Checks every field against its range and the engine's limits. Whether the adapter exists is checked later.
Status Validate(const Request& request, const EngineLimits& limits);

// A request's abort_key, and the index of one of its samples.
using SampleKey = std::pair<uint64_t, int>;

enum class FinishReason : uint8_t { kNone, kStop, kLength, kAbort };

// "stop", "length" or "abort"; "" for kNone.
const char* NameOf(FinishReason reason);

// The weights that a step ran on: the user's version numbers, and the engine's ids of those commits.
struct Versions {
  int64_t base = 0;
  std::optional<int64_t> adapter;
  uint64_t base_commit_id = 0;
  uint64_t adapter_commit_id = 0;

  bool operator==(const Versions&) const = default;
};

// The weights that computed a sample's generated tokens [start, end). An empty span names weights that computed no
// token, but a part of the KV cache that later tokens read, or of the prompt's scores and routes.
struct VersionSpan {
  int start = 0;
  int end = 0;
  Versions versions;
};

// Appends `span`, or extends the last span if it names the same weights.
void AppendSpan(std::vector<VersionSpan>& spans, const VersionSpan& span);

// What one sample has gained since its previous output.
struct Output {
  int request = 0;    // Position among the requests that were submitted together.
  int index = 0;      // Which of the request's samples.
  Status error;       // If set, the whole request failed.
  bool last = false;  // No sample of this request has another output to come.

  std::vector<int32_t> token_ids;
  std::vector<float> logprobs;
  std::vector<int32_t> top_token_ids;  // [tokens, SamplingParams::alternatives]
  std::vector<float> top_logprobs;
  std::vector<VersionSpan> versions;
  std::vector<int32_t> routed_experts;  // [tokens, MoE layers, top_k]
  FinishReason finish_reason = FinishReason::kNone;

  // These come with a sample's first token. The prompt's first token has no score, so they have one row fewer.
  std::vector<float> prompt_logprobs;
  std::vector<int32_t> prompt_top_token_ids;  // [prompt - 1, Request::prompt_logprobs]
  std::vector<float> prompt_top_logprobs;
  int cached_tokens = 0;
};

// Receives a submission's outputs. It is called on the step thread, so it must not block.
using OutputSink = std::function<void(Output)>;

}  // namespace moiety
