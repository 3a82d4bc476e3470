#include "runtime/batch/request_line.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <google/protobuf/descriptor.h>
#include <google/protobuf/util/json_util.h>
#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "core/json.h"
#include "core/text.h"
#include "moiety/v1/engine.pb.h"
#include "runtime/batch/request_id.h"

namespace moiety {
namespace {

using google::protobuf::FieldDescriptor;

constexpr const char* kPromptKey = "prompt_token_ids";
constexpr const char* kResumedKey = "resumed_tokens";

// The message field that a line's key sets, or null.
const FieldDescriptor* FieldOf(const std::string& key) {
  if (key == kPromptKey) return v1::Prompt::descriptor()->FindFieldByName("token_ids");
  if (key == kResumedKey) return v1::Prompt::descriptor()->FindFieldByName(key);
  return key == "prompts" || key == "stream" ? nullptr : v1::GenerateRequest::descriptor()->FindFieldByName(key);
}

Status UnknownField(const std::string& key) {
  if (key == "prompt" || key == "prompts" || key == "messages" || key == "text") {
    return Invalid("unknown field ", Quoted(key),
                   "; the engine takes prompt_token_ids, and `python -m moiety generate` takes text");
  }
  std::vector<std::string> known = {"id", kPromptKey, kResumedKey};
  for (int i = 0; i < v1::GenerateRequest::descriptor()->field_count(); ++i) {
    std::string name(v1::GenerateRequest::descriptor()->field(i)->name());
    if (FieldOf(name) != nullptr) known.push_back(std::move(name));
  }
  return Invalid("unknown field ", Quoted(key), DidYouMean(key, known));
}

// Data frames write whole numbers as 8.0 once a column has gaps.
bool IsWhole(const Json& value) {
  if (!value.is_number_float()) return value.is_number_integer();
  const double number = value.get<double>();
  return number == std::floor(number) && std::abs(number) < 0x1p53;
}

// What `value` should have been to suit the field's type, or null if it does.
const char* Wanted(const FieldDescriptor& field, const Json& value) {
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      if (!IsWhole(value)) return "a whole number";
      return std::abs(value.get<double>()) <= std::numeric_limits<int32_t>::max() ? nullptr : "below 2^31";
    case FieldDescriptor::CPPTYPE_INT64:
      if (!IsWhole(value)) return "a whole number";
      return value.is_number_unsigned() && value.get<uint64_t>() >> 63 != 0 ? "below 2^63" : nullptr;
    case FieldDescriptor::CPPTYPE_UINT64:
      return IsWhole(value) ? nullptr : "a whole number of 64 bits";
    case FieldDescriptor::CPPTYPE_FLOAT:
      if (!value.is_number()) return "a number";
      return std::abs(value.get<double>()) <= std::numeric_limits<float>::max() ? nullptr : "below 3.4e38";
    case FieldDescriptor::CPPTYPE_BOOL:
      return value.is_boolean() ? nullptr : "true or false";
    case FieldDescriptor::CPPTYPE_STRING:
      return value.is_string() ? nullptr : "a string";
    default:
      return nullptr;  // Protobuf's parser is the only judge of other types.
  }
}

Status WrongType(const std::string& what, const char* wanted, const Json& value) {
  if (value.is_structured()) return Invalid(what, " must be ", wanted, ", not an ", value.type_name());
  return Invalid(what, " must be ", wanted, ", not ",
                 value.is_string() ? Quoted(value.get<std::string>()) : value.dump());
}

// For a map from token ids, which JSON holds as strings.
Status CheckMap(const std::string& key, const FieldDescriptor& field, const Json& value) {
  if (!value.is_object()) return WrongType(key, "an object whose keys are token ids", value);
  for (const auto& [token, entry] : value.items()) {
    if (int32_t id = 0; !absl::SimpleAtoi(token, &id) || absl::StrCat(id) != token) {
      return Invalid(key, " has the key ", Quoted(token), ", which is not a token id");
    }
    if (const char* wanted = Wanted(*field.message_type()->map_value(), entry)) {
      return WrongType(absl::StrCat(key, " of the token ", token), wanted, entry);
    }
  }
  return OkStatus();
}

// Protobuf's JSON parser is too lenient to be left alone: it reads "8" as 8, and some of its releases flatten a list of
// lists, which would join a batch of prompts into one.
Status CheckType(const std::string& key, const FieldDescriptor& field, const Json& value) {
  if (field.is_map()) return CheckMap(key, field, value);
  if (!field.is_repeated()) {
    const char* wanted = Wanted(field, value);
    return wanted == nullptr ? OkStatus() : WrongType(key, wanted, value);
  }
  if (!value.is_array()) return WrongType(key, "a list", value);
  for (size_t i = 0; i < value.size(); ++i) {
    if (const char* wanted = Wanted(field, value[i]))
      return WrongType(absl::StrCat(key, " entry ", i), wanted, value[i]);
  }
  return OkStatus();
}

// Returns the line's object without its id. `id` is set if the line has a valid one.
StatusOr<Json> ParseObject(const std::string& text, std::string& id) {
  if (text.starts_with('[')) return Invalid("each line must be one JSON object; `jq -c '.[]'` turns a list into lines");
  ASSIGN_OR_RETURN(Json object, ParseJson(text));
  if (!object.is_object()) return Invalid("each line must be one JSON object, and this is a JSON ", object.type_name());
  if (const Json& given = object["id"]; !given.is_null()) {
    ASSIGN_OR_RETURN(id, IdText(given, text));
  }
  object.erase("id");
  return object;
}

StatusOr<v1::GenerateRequest> ParseMessage(const std::string& text, std::string& id) {
  ASSIGN_OR_RETURN(Json object, ParseObject(text, id));
  Json fields = Json::object();
  for (const auto& [key, value] : object.items()) {
    const FieldDescriptor* field = FieldOf(key);
    if (field == nullptr) return UnknownField(key);
    if (value.is_null()) continue;
    RETURN_IF_ERROR(CheckType(key, *field, value));
    if (field->containing_type() == v1::Prompt::descriptor()) {
      fields["prompts"][0][std::string(field->name())] = std::move(value);
    } else if (key == "seed" && value.get<double>() < 0) {
      fields[key] = static_cast<uint64_t>(value.get<int64_t>());  // Modulo 2^64, as in the gateway.
    } else {
      fields[key] = std::move(value);
    }
  }
  if (!fields["prompts"][0].contains("token_ids")) return Invalid(kPromptKey, " is missing");
  v1::GenerateRequest message;
  const auto parsed = google::protobuf::util::JsonStringToMessage(fields.dump(), &message);
  if (!parsed.ok()) return Invalid(std::string(parsed.message()));
  return message;
}

// Results files store this hash, so it must stay the same for a given request. The text below covers the fields with
// the first 16 numbers. Any later field is appended in protobuf's encoding, which is empty unless the field is set.
std::string HashOf(const Request& request, v1::GenerateRequest message) {
  constexpr int kFieldsInText = 16;
  const SamplingParams& sampling = request.sampling;
  std::string text = absl::StrFormat(
      "%s %d %a %a %d %a %a %s %d %s %d %d %d %d %s", absl::StrJoin(request.prompt_token_ids, ","),
      request.max_tokens.value_or(0), sampling.temperature, sampling.top_p, std::max(sampling.top_k, 0), sampling.min_p,
      sampling.repetition_penalty, request.seed ? absl::StrCat(*request.seed) : "", request.n,
      absl::StrJoin(request.stop_token_ids, ","), request.ignore_eos, request.prompt_logprobs.value_or(-1),
      static_cast<int>(sampling.logprobs_mode), request.return_routed_experts, request.adapter);
  for (int number = 1; number <= kFieldsInText; ++number) {
    message.GetReflection()->ClearField(&message, v1::GenerateRequest::descriptor()->FindFieldByNumber(number));
  }
  message.clear_logit_bias();  // A map is encoded in no fixed order.
  text += message.SerializeAsString();
  for (const auto& [token, bias] : request.logit_bias) absl::StrAppendFormat(&text, " %d:%a", token, bias);
  if (request.resumed_tokens != 0) absl::StrAppend(&text, " resumed ", request.resumed_tokens);
  if (request.scores_only()) text += " scores only";
  return absl::StrFormat("%016x", XXH3_64bits(text.data(), text.size()));
}

}  // namespace

RequestLine ParseRequestLine(const Line& line) {
  std::string id = absl::StrCat(line.number);
  StatusOr<v1::GenerateRequest> message = ParseMessage(line.text, id);
  if (!message.ok()) return {std::move(id), message.status()};
  StatusOr<std::vector<Request>> requests = RequestsOf(*message);
  if (!requests.ok()) return {std::move(id), requests.status()};
  std::string hash = HashOf(requests->front(), *std::move(message));
  return {std::move(id), std::move(requests->front()), std::move(hash)};
}

Status CheckRequestFile(const std::string& path) {
  ASSIGN_OR_RETURN(const std::unique_ptr<LineReader> reader, LineReader::Open(path));
  UniqueIds ids;
  while (true) {
    ASSIGN_OR_RETURN(const std::optional<Line> line, reader->Next());
    if (!line) return OkStatus();
    std::string id = absl::StrCat(line->number);
    ParseObject(line->text, id).IgnoreError();  // A bad line fails alone, when the job reaches it.
    RETURN_IF_ERROR(WithContext(ids.Add(id, line->number), path));
  }
}

}  // namespace moiety
