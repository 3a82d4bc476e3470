#include "runtime/engine/request.h"

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "moiety/v1/engine.pb.h"

namespace moiety {
namespace {

// The range of a temperature or a penalty. Dividing a logit by a number outside it could overflow or underflow.
constexpr float kLeastDivisor = 1e-6F;
constexpr float kGreatestDivisor = 1e6F;
constexpr float kGreatestCountPenalty = 2;

bool Within(float value, float least, float greatest) { return value >= least && value <= greatest; }

Status CheckTokens(const char* field, const std::vector<int32_t>& tokens, int vocab_size) {
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] < 0 || tokens[i] >= vocab_size) {
      return Invalid(field, "[", i, "] is ", tokens[i], ", outside the model's vocabulary of ", vocab_size, " tokens");
    }
  }
  return OkStatus();
}

Status CheckScoring(const Request& request, int max_model_len) {
  if (!request.prompt_logprobs) {
    return Invalid(
        "max_tokens must be at least 1, not 0; to score the prompt and generate nothing, set prompt_logprobs");
  }
  if (request.n != 1) return Invalid("n must be 1 with max_tokens 0, not ", request.n);
  if (std::ssize(request.prompt_token_ids) > max_model_len) {
    return Invalid("a prompt of ", request.prompt_token_ids.size(), " tokens exceeds the context of ", max_model_len,
                   "; shorten it or raise --max-model-len");
  }
  return OkStatus();
}

Status RefuseImages(const std::vector<int32_t>& prompt, const std::vector<int32_t>& image_token_ids) {
  const auto found = std::ranges::find_first_of(prompt, image_token_ids);
  if (found == prompt.end()) return OkStatus();
  return Invalid("prompt_token_ids[", found - prompt.begin(), "] is ", *found, ", which stands for an image or a ",
                 "video; only the text model is served");
}

Status CheckLengths(const Request& request, int max_model_len) {
  const auto prompt = static_cast<int64_t>(request.prompt_token_ids.size());
  if (prompt == 0) return Invalid("prompt_token_ids is empty");
  if (request.resumed_tokens < 0 || request.resumed_tokens > prompt) {
    return Invalid("resumed_tokens must be between 0 and the prompt's length of ", prompt, ", not ",
                   request.resumed_tokens);
  }
  if (request.scores_only()) return CheckScoring(request, max_model_len);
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

Status CheckMinTokens(const Request& request, const EngineLimits& limits) {
  if (request.min_tokens < 0) return Invalid("min_tokens must be at least 0, not ", request.min_tokens);
  const int left = request.min_tokens - request.resumed_tokens;
  if (left <= 0) return OkStatus();
  if (request.max_tokens && left > *request.max_tokens) {
    return Invalid("min_tokens ", request.min_tokens, " exceeds max_tokens ", *request.max_tokens,
                   request.resumed_tokens > 0 ? absl::StrCat(" plus resumed_tokens ", request.resumed_tokens) : "");
  }
  if (std::ssize(BannedTokens(request, limits)) == limits.vocab_size) {
    return Invalid("min_tokens leaves no token to sample, since every one is a stop token or an end token");
  }
  return OkStatus();
}

Status CheckLogitBias(const std::vector<TokenBias>& biases, int vocab_size) {
  for (const auto& [token, bias] : biases) {
    if (token < 0 || token >= vocab_size) {
      return Invalid("logit_bias names the token ", token, ", outside the model's vocabulary of ", vocab_size,
                     " tokens");
    }
    if (!std::isfinite(bias)) {
      return Invalid("logit_bias of the token ", token, " must be finite, not ", bias, "; -100 in effect bans a token");
    }
  }
  return OkStatus();
}

Status CheckAlternatives(const char* field, int count, int vocab_size) {
  const int most = std::min(kMaxTopLogprobs, vocab_size);
  return count < 0 || count > most ? Invalid(field, " must be between 0 and ", most, ", not ", count) : OkStatus();
}

StatusOr<LogprobsMode> ParseLogprobsMode(const std::string& name) {
  const std::vector<std::string> names = {"processed_logprobs", "temperature_logprobs", "raw_logprobs"};
  if (name.empty() || name == names[0]) return LogprobsMode::kProcessed;
  if (name == names[1]) return LogprobsMode::kTemperature;
  if (name == names[2]) return LogprobsMode::kRaw;
  return Invalid("logprobs_mode must be ", names[0], ", ", names[1], " or ", names[2], ", not ", Quoted(name),
                 DidYouMean(name, names));
}

// A new sampling field gets a line here and a range in CheckSampling. SamplingParams holds its default.
StatusOr<SamplingParams> SamplingOf(const v1::GenerateRequest& message) {
  SamplingParams params;
  if (message.has_temperature()) params.temperature = message.temperature();
  if (message.has_top_p()) params.top_p = message.top_p();
  if (message.has_repetition_penalty()) params.repetition_penalty = message.repetition_penalty();
  params.top_k = message.top_k();
  params.min_p = message.min_p();
  params.alternatives = message.logprobs();
  params.presence_penalty = message.presence_penalty();
  params.frequency_penalty = message.frequency_penalty();
  ASSIGN_OR_RETURN(params.logprobs_mode, ParseLogprobsMode(message.logprobs_mode()));
  return params;
}

Status CheckSampling(const SamplingParams& params) {
  if (params.temperature != 0 && !Within(params.temperature, kLeastDivisor, kGreatestDivisor)) {
    return Invalid("temperature must be 0, or between 1e-6 and 1e6, not ", params.temperature);
  }
  if (params.top_p == 0 || !Within(params.top_p, 0, 1)) {
    return Invalid("top_p must be above 0 and at most 1, not ", params.top_p);
  }
  if (params.top_k < -1) return Invalid("top_k must be positive, or 0 or -1 for off, not ", params.top_k);
  if (!Within(params.min_p, 0, 1)) return Invalid("min_p must be between 0 and 1, not ", params.min_p);
  if (!Within(params.repetition_penalty, kLeastDivisor, kGreatestDivisor)) {
    return Invalid("repetition_penalty must be between 1e-6 and 1e6 (1 is off), not ", params.repetition_penalty);
  }
  for (const auto& [field, penalty] : {std::pair("presence_penalty", params.presence_penalty),
                                       std::pair("frequency_penalty", params.frequency_penalty)}) {
    if (!Within(penalty, -kGreatestCountPenalty, kGreatestCountPenalty)) {
      return Invalid(field, " must be between -2 and 2 (0 is off), not ", penalty);
    }
  }
  return OkStatus();
}

}  // namespace

StatusOr<std::vector<Request>> RequestsOf(const v1::GenerateRequest& message) {
  // These are copied for every prompt, so they are bounded first.
  if (message.stop_token_ids_size() > kMaxStopTokens) {
    return Invalid("stop_token_ids has more than ", kMaxStopTokens, " entries");
  }
  if (message.adapter().size() > kMaxIdBytes) return Invalid("adapter is longer than ", kMaxIdBytes, " bytes");
  if (message.cache_salt().size() > kMaxIdBytes) return Invalid("cache_salt is longer than ", kMaxIdBytes, " bytes");
  if (message.logit_bias_size() > kMaxLogitBiases) {
    return Invalid("logit_bias has more than ", kMaxLogitBiases, " entries");
  }
  Request shared = {.adapter = message.adapter(),
                    .stop_token_ids = {message.stop_token_ids().begin(), message.stop_token_ids().end()},
                    .ignore_eos = message.ignore_eos(),
                    .return_routed_experts = message.return_routed_experts(),
                    .stream = message.stream(),
                    .min_tokens = message.min_tokens(),
                    .cache_salt = message.cache_salt(),
                    .priority = message.priority()};
  for (const auto& entry : message.logit_bias()) shared.logit_bias.push_back({entry.first, entry.second});
  std::ranges::sort(shared.logit_bias, {}, &TokenBias::token);
  ASSIGN_OR_RETURN(shared.sampling, SamplingOf(message));
  if (message.has_max_tokens()) shared.max_tokens = message.max_tokens();
  if (message.has_seed()) shared.seed = message.seed();
  if (message.has_n()) shared.n = message.n();
  if (message.has_prompt_logprobs()) shared.prompt_logprobs = message.prompt_logprobs();

  std::vector<Request> requests;
  requests.reserve(message.prompts_size());
  for (const v1::Prompt& prompt : message.prompts()) {
    Request& request = requests.emplace_back(shared);
    request.id = prompt.id();
    request.prompt_token_ids.assign(prompt.token_ids().begin(), prompt.token_ids().end());
    if (prompt.has_seed()) request.seed = prompt.seed();
    if (prompt.has_max_tokens()) request.max_tokens = prompt.max_tokens();
    if (prompt.has_adapter()) request.adapter = prompt.adapter();
    request.resumed_tokens = prompt.resumed_tokens();
    request.abort_key = prompt.abort_key();
  }
  return requests;
}

std::vector<int32_t> BannedTokens(const Request& request, const EngineLimits& limits) {
  std::vector<int32_t> tokens = request.stop_token_ids;
  // A config may name an end token that the vocabulary lacks.
  std::ranges::copy_if(limits.eos_token_ids, std::back_inserter(tokens),
                       [&limits](int32_t token) { return token >= 0 && token < limits.vocab_size; });
  std::ranges::sort(tokens);
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
  return tokens;
}

Status Validate(const Request& request, const EngineLimits& limits) {
  if (request.id.size() > kMaxIdBytes) return Invalid("id is longer than ", kMaxIdBytes, " bytes");
  if (request.adapter.size() > kMaxIdBytes) return Invalid("adapter is longer than ", kMaxIdBytes, " bytes");
  RETURN_IF_ERROR(CheckLengths(request, limits.max_model_len));
  RETURN_IF_ERROR(RefuseImages(request.prompt_token_ids, limits.image_token_ids));
  RETURN_IF_ERROR(CheckTokens("prompt_token_ids", request.prompt_token_ids, limits.vocab_size));
  RETURN_IF_ERROR(CheckTokens("stop_token_ids", request.stop_token_ids, limits.vocab_size));
  RETURN_IF_ERROR(CheckSampling(request.sampling));
  RETURN_IF_ERROR(CheckMinTokens(request, limits));
  RETURN_IF_ERROR(CheckLogitBias(request.logit_bias, limits.vocab_size));
  if (request.n < 1 || request.n > kMaxSamples) {
    return Invalid("n must be between 1 and ", kMaxSamples, ", not ", request.n);
  }
  RETURN_IF_ERROR(CheckAlternatives("logprobs", request.sampling.alternatives, limits.vocab_size));
  RETURN_IF_ERROR(CheckAlternatives("prompt_logprobs", request.prompt_logprobs.value_or(0), limits.vocab_size));
  if (request.return_routed_experts && limits.moe_layers == 0) {
    return Invalid("return_routed_experts needs a model with experts, and this one is dense");
  }
  return OkStatus();
}

const char* NameOf(FinishReason reason) {
  constexpr const char* kNames[] = {"", "stop", "length", "abort"};
  return kNames[static_cast<int>(reason)];
}

void AppendSpan(std::vector<VersionSpan>& spans, const VersionSpan& span) {
  if (spans.empty() || spans.back().versions != span.versions) spans.push_back(span);
  spans.back().end = span.end;
}

}  // namespace moiety
