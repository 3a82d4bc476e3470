#include "runtime/batch/json_lines.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <span>

#include "core/json.h"
#include "core/text.h"

namespace moiety {
namespace {

std::string Dump(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

Status Wrong(const char* wanted, const Json& value) {
  if (value.is_structured()) return Invalid("must be ", wanted, ", not an ", value.type_name());
  return Invalid("must be ", wanted, ", not ", value.is_string() ? Quoted(value.get<std::string>()) : Dump(value));
}

// Data frames write whole numbers as 8.0 once a column has gaps.
bool IsWhole(const Json& value) {
  if (!value.is_number_float()) return value.is_number_integer();
  const double number = value.get<double>();
  return number == std::floor(number) && std::abs(number) < 0x1p53;
}

Status Read(const Json& value, int& out) {
  if (!IsWhole(value)) return Wrong("a whole number", value);
  if (std::abs(value.get<double>()) > std::numeric_limits<int>::max()) return Wrong("below 2^31", value);
  out = value.get<int>();
  return OkStatus();
}

Status Read(const Json& value, uint64_t& out) {
  if (!IsWhole(value)) return Wrong("a whole number of 64 bits", value);
  out = value.is_number_unsigned() ? value.get<uint64_t>() : static_cast<uint64_t>(value.get<int64_t>());
  return OkStatus();
}

Status Read(const Json& value, float& out) {
  if (!value.is_number()) return Wrong("a number", value);
  out = value.get<float>();
  return OkStatus();
}

Status Read(const Json& value, bool& out) {
  if (!value.is_boolean()) return Wrong("true or false", value);
  out = value.get<bool>();
  return OkStatus();
}

Status Read(const Json& value, std::string& out) {
  if (!value.is_string()) return Wrong("a string", value);
  out = value.get<std::string>();
  return OkStatus();
}

Status Read(const Json& value, std::vector<int32_t>& out) {
  if (!value.is_array()) return Wrong("a list of token ids", value);
  out.resize(value.size());
  for (size_t i = 0; i < out.size(); ++i) {
    if (const Status read = Read(value[i], out[i]); !read.ok()) return Invalid("entry ", i, " ", read.message());
  }
  return OkStatus();
}

template <typename T>
Status Read(const Json& value, std::optional<T>& out) {
  return Read(value, out.emplace());
}

struct Field {
  const char* name;
  Status (*read)(const Json&, Request&);
};

template <auto Member>
Status ReadMember(const Json& value, Request& request) {
  return Read(value, request.*Member);
}

constexpr std::array<Field, 14> kFields = {{
    {"prompt_token_ids", ReadMember<&Request::prompt_token_ids>},
    {"adapter", ReadMember<&Request::adapter>},
    {"max_tokens", ReadMember<&Request::max_tokens>},
    {"temperature", ReadMember<&Request::temperature>},
    {"top_p", ReadMember<&Request::top_p>},
    {"top_k", ReadMember<&Request::top_k>},
    {"min_p", ReadMember<&Request::min_p>},
    {"repetition_penalty", ReadMember<&Request::repetition_penalty>},
    {"seed", ReadMember<&Request::seed>},
    {"n", ReadMember<&Request::n>},
    {"stop_token_ids", ReadMember<&Request::stop_token_ids>},
    {"ignore_eos", ReadMember<&Request::ignore_eos>},
    {"prompt_logprobs", ReadMember<&Request::prompt_logprobs>},
    {"return_routed_experts", ReadMember<&Request::return_routed_experts>},
}};

Status UnknownField(const std::string& name) {
  if (name == "prompt" || name == "messages" || name == "text") {
    return Invalid("unknown field ", Quoted(name),
                   "; the engine takes prompt_token_ids, and `python -m moiety generate` takes text");
  }
  std::vector<std::string> known = {"id", "logprobs_mode"};
  for (const Field& field : kFields) known.emplace_back(field.name);
  return Invalid("unknown field ", Quoted(name), DidYouMean(name, known));
}

Status ReadField(const std::string& name, const Json& value, Request& request) {
  if (name == "id") return OkStatus();
  if (name == "logprobs_mode") {
    if (value.is_null()) return OkStatus();
    ASSIGN_OR_RETURN(request.logprobs_mode,
                     ParseLogprobsMode(value.is_string() ? value.get<std::string>() : Dump(value)));
    return OkStatus();
  }
  const auto* field = std::find_if(kFields.begin(), kFields.end(), [&](const Field& f) { return name == f.name; });
  if (field == kFields.end()) return UnknownField(name);
  const Status read = value.is_null() ? OkStatus() : field->read(value, request);
  return read.ok() ? read : Invalid(name, " ", read.message());
}

// Result files keep it, so a field that is added later may count only where it is not the default.
std::string HashOf(const Request& request) {
  const std::string fields = absl::StrFormat(
      "%s %d %a %a %d %a %a %s %d %s %d %d %d %d %s", absl::StrJoin(request.prompt_token_ids, ","),
      request.max_tokens.value_or(0), request.temperature, request.top_p, std::max(request.top_k, 0), request.min_p,
      request.repetition_penalty, request.seed ? absl::StrCat(*request.seed) : "", request.n,
      absl::StrJoin(request.stop_token_ids, ","), request.ignore_eos, request.prompt_logprobs.value_or(-1),
      static_cast<int>(request.logprobs_mode), request.return_routed_experts, request.adapter);
  return absl::StrFormat("%016x", XXH3_64bits(fields.data(), fields.size()));
}

StatusOr<Request> ParseRequest(const std::string& text, std::string& id) {
  if (text.starts_with('[')) return Invalid("each line must be one JSON object; `jq -c '.[]'` turns a list into lines");
  ASSIGN_OR_RETURN(const Json object, ParseJson(text));
  if (!object.is_object()) return Invalid("each line must be one JSON object, and this is a JSON ", object.type_name());
  if (const auto given = object.find("id"); given != object.end() && !given->is_null()) {
    if (!given->is_string() && !given->is_number())
      return Invalid("id ", Wrong("a string or a number", *given).message());
    if (Dump(*given).size() > kMaxIdBytes) return Invalid("id is longer than ", kMaxIdBytes, " bytes");
    id = Dump(*given);
  }
  Request request;
  for (const auto& [name, value] : object.items()) RETURN_IF_ERROR(ReadField(name, value, request));
  if (!object.contains("prompt_token_ids")) return Invalid("prompt_token_ids is missing");
  return request;
}

void AppendNumber(std::string& line, int32_t value) { absl::StrAppend(&line, value); }

// The exact value, as gRPC would carry it. JSON has no -inf.
void AppendNumber(std::string& line, float value) {
  std::array<char, 32> digits;
  const double finite = std::max(value, std::numeric_limits<float>::lowest());
  const std::string_view text(digits.data(), std::to_chars(digits.begin(), digits.end(), finite).ptr);
  line += text;
  if (text.find_first_of(".e") == std::string_view::npos) line += ".0";
}

// `inner` gives the sizes of the lists within.
template <typename T>
void AppendList(std::string& line, std::span<const T> values, std::span<const int> inner, bool null_first = false) {
  size_t stride = 1;
  for (const int size : inner) stride *= size;
  line += null_first ? "[null" : "[";
  for (size_t at = 0; at < values.size(); at += stride) {
    if (at > 0 || null_first) line += ',';
    if (inner.empty()) {
      AppendNumber(line, values[at]);
    } else {
      AppendList(line, values.subspan(at, stride), inner.subspan(1));
    }
  }
  line += ']';
}

template <typename T>
void AppendField(std::string& line, const char* name, const std::vector<T>& values, const std::vector<int>& inner = {},
                 bool null_first = false) {
  absl::StrAppend(&line, ",\"", name, "\":");
  AppendList<T>(line, values, inner, null_first);
}

void AppendVersions(std::string& line, const std::vector<VersionSpan>& spans) {
  line += ",\"versions\":[";
  for (const VersionSpan& span : spans) {
    const std::optional<int64_t>& adapter = span.versions.adapter;
    absl::StrAppend(&line, &span == spans.data() ? "" : ",", "{\"start\":", span.start, ",\"end\":", span.end,
                    ",\"base\":", span.versions.base, ",\"adapter\":", adapter ? absl::StrCat(*adapter) : "null", "}");
  }
  line += ']';
}

}  // namespace

RequestLine ParseRequestLine(const Line& line) {
  std::string id = absl::StrCat(line.number);
  StatusOr<Request> request = ParseRequest(line.text, id);
  std::string hash = request.ok() ? HashOf(*request) : "";
  return {std::move(id), std::move(request), std::move(hash)};
}

std::string FormatResultLine(const std::string& id, const std::string& hash, const Output& output,
                             std::optional<int> top_logprobs, const EngineLimits& limits) {
  std::string line = absl::StrCat("{\"id\":", id);
  if (!output.error.ok()) return absl::StrCat(line, ",\"error\":", Dump(std::string(output.error.message())), "}\n");
  absl::StrAppend(&line, ",\"index\":", output.index, ",\"finish_reason\":\"", NameOf(output.finish_reason), "\"");
  AppendField(line, "token_ids", output.token_ids);
  AppendField(line, "logprobs", output.logprobs);
  AppendVersions(line, output.versions);
  if (top_logprobs) AppendField(line, "prompt_logprobs", output.prompt_logprobs, {}, true);
  if (const int width = top_logprobs.value_or(0); width > 0) {
    AppendField(line, "prompt_top_token_ids", output.prompt_top_token_ids, {width}, true);
    AppendField(line, "prompt_top_logprobs", output.prompt_top_logprobs, {width}, true);
  }
  if (!output.routed_experts.empty()) {
    AppendField(line, "routed_experts", output.routed_experts, {limits.moe_layers, limits.top_k});
  }
  return absl::StrCat(line, ",\"request_hash\":\"", hash, "\"}\n");
}

StatusOr<ResultKey> ParseResultKey(const std::string& line) {
  ASSIGN_OR_RETURN(const Json object, ParseJson(line));
  if (!object.is_object() || !object.contains("id")) return Invalid("it has no id");
  if (object.contains("error")) return ResultKey{Dump(object["id"])};
  int index = -1;
  if (!object.contains("index") || !Read(object["index"], index).ok() || index < 0 || index >= kMaxSamples) {
    return Invalid("it has neither a valid index nor an error");
  }
  ResultKey key{Dump(object["id"]), index};
  if (object.contains("request_hash")) RETURN_IF_ERROR(Read(object["request_hash"], key.hash));
  return key;
}

}  // namespace moiety
