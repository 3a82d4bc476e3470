#include "launch/speculative_config.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <string>
#include <vector>

#include "core/json.h"
#include "core/text.h"
#include "runtime/options/drafts.h"

namespace moiety {
namespace {

constexpr const char* kMethod = "method";
constexpr const char* kTokens = "num_speculative_tokens";
constexpr const char* kProbability = "suffix_decoding_min_token_prob";

bool IsBetween(const Json& value, double least, double greatest) {
  return value.is_number() && value.get<double>() >= least && value.get<double>() <= greatest;
}

}  // namespace

Status ReadSpeculativeConfig(std::string_view text, EngineOptions& options) {
  ASSIGN_OR_RETURN(const Json config, ParseJson(text));
  if (!config.is_object()) return Invalid(R"(takes a JSON object, as in {"method": "suffix"})");
  const Json given = config.value(kMethod, Json());
  const std::string method = given.is_string() ? given.get<std::string>() : "";
  const bool head = method == "mtp" || method.ends_with("_mtp");
  const Json tokens = config.value(kTokens, Json(head ? 1 : kUsualSuffixTokens));
  if (!head && method != "suffix" && !(given.is_null() && tokens == 0)) {
    return Invalid(R"("method" must be "suffix" (drafts from the prompt and the samples) or "mtp" (the model's head))",
                   given.is_null() ? "" : absl::StrCat(", not ", Quoted(given.is_string() ? method : given.dump())));
  }
  std::vector<std::string> keys = {kMethod, kTokens};
  if (!head) keys.emplace_back(kProbability);
  for (const auto& [key, value] : config.items()) {
    if (std::ranges::count(keys, key) > 0) continue;
    return Invalid("this method takes ", absl::StrJoin(keys, ", "), ", but not ", Quoted(key), DidYouMean(key, keys));
  }
  if (!tokens.is_number_integer() || !IsBetween(tokens, 0, kMostDraftTokens)) {
    return Invalid(kTokens, " must be a whole number from 0 to ", kMostDraftTokens, ", not ", Quoted(tokens.dump()));
  }
  if (config.contains(kProbability)) {
    const Json& probability = config[kProbability];
    if (!IsBetween(probability, 0, 1)) {
      return Invalid(kProbability, " must be a number from 0 to 1, not ", Quoted(probability.dump()));
    }
    options.min_draft_probability = probability.get<double>();
  }
  options.num_speculative_tokens = head ? tokens.get<int>() : 0;
  options.suffix_tokens = head ? 0 : tokens.get<int>();
  return OkStatus();
}

}  // namespace moiety
