#include "runtime/batch/result_line.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <utility>
#include <vector>

#include "runtime/batch/request_id.h"

namespace moiety {
namespace {

using OrderedJson = nlohmann::ordered_json;

// JSON has no infinity.
std::vector<float> Finite(std::vector<float> logprobs) {
  for (float& logprob : logprobs) logprob = std::max(logprob, std::numeric_limits<float>::lowest());
  return logprobs;
}

// Groups a list's entries into lists of `width`.
OrderedJson InRows(OrderedJson list, int width) {
  OrderedJson rows = OrderedJson::array();
  for (auto first = list.begin(); first != list.end(); first += width) {
    rows.push_back(OrderedJson::array_t(std::make_move_iterator(first), std::make_move_iterator(first + width)));
  }
  return rows;
}

// The prompt's first token has no score.
OrderedJson AfterNull(OrderedJson list) {
  list.insert(list.begin(), nullptr);
  return list;
}

OrderedJson SampleFields(const ResultLabels& labels, const Output& output, const EngineLimits& limits) {
  OrderedJson versions = OrderedJson::array();
  for (const VersionSpan& span : output.versions) {
    const std::optional<int64_t>& adapter = span.versions.adapter;
    versions.push_back({{"start", span.start},
                        {"end", span.end},
                        {"base", span.versions.base},
                        {"adapter", adapter ? OrderedJson(*adapter) : OrderedJson()}});
  }
  // An ordered object copies its values when it grows, so it gets its room first.
  constexpr size_t kMostFields = 16;
  OrderedJson fields = OrderedJson::object();
  fields.get_ref<OrderedJson::object_t&>().reserve(kMostFields);
  fields["index"] = output.index;
  fields["finish_reason"] = NameOf(output.finish_reason);
  fields["token_ids"] = output.token_ids;
  fields["logprobs"] = Finite(output.logprobs);
  if (labels.logprobs > 0) {
    fields["top_token_ids"] = InRows(output.top_token_ids, labels.logprobs);
    fields["top_logprobs"] = InRows(Finite(output.top_logprobs), labels.logprobs);
  }
  fields["versions"] = std::move(versions);
  if (labels.prompt_logprobs) fields["prompt_logprobs"] = AfterNull(Finite(output.prompt_logprobs));
  if (const int width = labels.prompt_logprobs.value_or(0); width > 0) {
    fields["prompt_top_token_ids"] = AfterNull(InRows(output.prompt_top_token_ids, width));
    fields["prompt_top_logprobs"] = AfterNull(InRows(Finite(output.prompt_top_logprobs), width));
  }
  if (!output.routed_experts.empty()) {
    fields["routed_experts"] = InRows(InRows(output.routed_experts, limits.top_k), limits.moe_layers);
  }
  fields["request_hash"] = labels.request_hash;
  fields["computed_by"] = labels.computed_by;
  return fields;
}

}  // namespace

std::string FormatResultLine(const ResultLabels& labels, const Output& output, const EngineLimits& limits) {
  const OrderedJson fields = output.error.ok() ? SampleFields(labels, output, limits)
                                               : OrderedJson{{"error", std::string(output.error.message())}};
  // The id goes in as text, in place of the opening brace, since the library cannot hold a number of any length.
  std::string line = fields.dump(-1, ' ', false, OrderedJson::error_handler_t::replace);
  line.replace(0, 1, absl::StrCat("{\"id\":", labels.id, ","));
  line += '\n';
  return line;
}

StatusOr<ParsedResult> ParseResultLine(const std::string& line) {
  ASSIGN_OR_RETURN(Json object, ParseJson(line));
  if (!object.is_object()) return Invalid("it is not an object");
  ASSIGN_OR_RETURN(std::string id, IdText(object["id"], line));
  if (object.contains("error")) return ParsedResult{std::move(id)};
  const Json& index = object["index"];
  const Json& hash = object["request_hash"];
  const Json& computed_by = object["computed_by"];
  if (!index.is_number_unsigned() || index.get<uint64_t>() >= kMaxSamples) return Invalid("it has no valid index");
  if (!hash.is_string()) return Invalid("it has no request_hash");
  if (!computed_by.is_null() && !computed_by.is_object()) return Invalid("its computed_by is not an object");
  return ParsedResult{std::move(id), index.get<int>(), hash.get<std::string>(), computed_by};
}

}  // namespace moiety
