#include "runtime/engine/request.h"

#include <algorithm>

#include "core/text.h"

namespace moiety {
namespace {

// Beyond these a logit overflows, or vanishes, when it is divided.
constexpr float kLeastDivisor = 1e-6F;
constexpr float kGreatestDivisor = 1e6F;

bool Within(float value, float least, float greatest) { return value >= least && value <= greatest; }

Status CheckTokens(const char* field, const std::vector<int32_t>& tokens, int vocab_size) {
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] < 0 || tokens[i] >= vocab_size) {
      return Invalid(field, "[", i, "] is ", tokens[i], ", outside the model's vocabulary of ", vocab_size, " tokens");
    }
  }
  return OkStatus();
}

Status CheckLengths(const Request& request, int max_model_len) {
  const auto prompt = static_cast<int64_t>(request.prompt_token_ids.size());
  if (prompt == 0) return Invalid("prompt_token_ids is empty");
  if (prompt >= max_model_len) {
    return Invalid("a prompt of ", prompt, " tokens leaves no room to generate in a context of ", max_model_len,
                   "; shorten it or raise --max-model-len");
  }
  if (!request.max_tokens) return OkStatus();
  if (*request.max_tokens < 1) return Invalid("max_tokens must be at least 1, not ", *request.max_tokens);
  if (prompt + *request.max_tokens > max_model_len) {
    return Invalid("a prompt of ", prompt, " tokens and max_tokens ", *request.max_tokens, " exceed the context of ",
                   max_model_len, "; lower max_tokens, leave it out to use the rest, or raise --max-model-len");
  }
  return OkStatus();
}

Status CheckSampling(const Request& request) {
  if (request.temperature != 0 && !Within(request.temperature, kLeastDivisor, kGreatestDivisor)) {
    return Invalid("temperature must be 0, or between 1e-6 and 1e6, not ", request.temperature);
  }
  if (request.top_p == 0 || !Within(request.top_p, 0, 1)) {
    return Invalid("top_p must be above 0 and at most 1, not ", request.top_p);
  }
  if (request.top_k < -1) return Invalid("top_k must be positive, or 0 or -1 for off, not ", request.top_k);
  if (!Within(request.min_p, 0, 1)) return Invalid("min_p must be between 0 and 1, not ", request.min_p);
  if (!Within(request.repetition_penalty, kLeastDivisor, kGreatestDivisor)) {
    return Invalid("repetition_penalty must be between 1e-6 and 1e6 (1 is off), not ", request.repetition_penalty);
  }
  if (request.n < 1 || request.n > kMaxSamples) {
    return Invalid("n must be between 1 and ", kMaxSamples, ", not ", request.n);
  }
  return OkStatus();
}

}  // namespace

Status Validate(const Request& request, const EngineLimits& limits) {
  if (request.id.size() > kMaxIdBytes) return Invalid("id is longer than ", kMaxIdBytes, " bytes");
  RETURN_IF_ERROR(CheckLengths(request, limits.max_model_len));
  RETURN_IF_ERROR(CheckTokens("prompt_token_ids", request.prompt_token_ids, limits.vocab_size));
  if (request.stop_token_ids.size() > kMaxStopTokens) {
    return Invalid("stop_token_ids has more than ", kMaxStopTokens, " entries");
  }
  RETURN_IF_ERROR(CheckTokens("stop_token_ids", request.stop_token_ids, limits.vocab_size));
  RETURN_IF_ERROR(CheckSampling(request));
  const int alternatives = request.prompt_logprobs.value_or(0);
  if (const int most = std::min(kMaxTopLogprobs, limits.vocab_size); alternatives < 0 || alternatives > most) {
    return Invalid("prompt_logprobs must be between 0 and ", most, ", not ", alternatives);
  }
  if (request.return_routed_experts && limits.moe_layers == 0) {
    return Invalid("return_routed_experts needs a model with experts, and this one is dense");
  }
  return OkStatus();
}

const char* NameOf(FinishReason reason) {
  constexpr const char* kNames[] = {"", "stop", "length", "abort"};
  return kNames[static_cast<int>(reason)];
}

StatusOr<LogprobsMode> ParseLogprobsMode(const std::string& name) {
  const std::vector<std::string> names = {"processed_logprobs", "temperature_logprobs", "raw_logprobs"};
  if (name == names[0]) return LogprobsMode::kProcessed;
  if (name == names[1]) return LogprobsMode::kTemperature;
  if (name == names[2]) return LogprobsMode::kRaw;
  return Invalid("logprobs_mode must be ", names[0], ", ", names[1], " or ", names[2], ", not ", Quoted(name),
                 DidYouMean(name, names));
}

}  // namespace moiety
