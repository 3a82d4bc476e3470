#include "runtime/models/config_reader.h"

#include <absl/strings/str_join.h>
#include <re2/re2.h>

#include <algorithm>
#include <cfloat>

#include "core/json.h"

namespace moiety {
namespace {

constexpr int64_t kLargestCount = 1 << 24;
constexpr size_t kLongestValue = 200;

bool IsCount(const Json& value, int least) {
  return value.is_number_unsigned() && value.get<uint64_t>() <= kLargestCount && value.get<int>() >= least;
}

std::string AsText(const Json& value) { return value.dump(-1, ' ', /*ensure_ascii=*/true); }

}  // namespace

StatusOr<Json> ParseConfig(std::string text) {
  RE2::GlobalReplace(&text, R"((_limit"\s*:\s*\[[-+.\deE\s]*,\s*)Infinity)", R"(\1{"__float__": "Infinity"})");
  return ParseJson(text);
}

const Json* ConfigReader::Find(const std::string& key) const {
  findings_.asked.insert(path_ + key);
  const auto found = object_.find(key);
  return found == object_.end() || found->is_null() ? nullptr : &*found;
}

template <typename Value>
Value ConfigReader::Record(const std::string& key, Value value) {
  const auto first = first_spellings_.find(key);
  findings_.values[scope_ + (first != first_spellings_.end() ? first->second : key)] = {path_ + key, AsText(value)};
  return value;
}

ConfigReader ConfigReader::Stored() const {
  ConfigReader stored(stored_, findings_);
  stored.path_ = path_;
  return stored;
}

bool ConfigReader::Has(const std::string& key) const { return Find(key) != nullptr; }

bool ConfigReader::Overridden(const std::string& key) const {
  const Json* value = Find(key);
  const Json* stored = Stored().Find(key);
  return value == nullptr || stored == nullptr ? value != stored : *value != *stored;
}

bool ConfigReader::IsNull(const std::string& key) const { return object_.contains(key) && !Has(key); }

bool ConfigReader::Equals(const std::string& key, const char* json) const {
  return Has(key) && *Find(key) == Json::parse(json);
}

void ConfigReader::Require(bool holds, const std::string& key, const std::string& rule) {
  if (holds) return;
  const std::string value = Has(key) ? AsText(*Find(key)).substr(0, kLongestValue) : "not set";
  findings_.status.Update(Invalid(path_, key, " is ", value, ", but ", rule));
}

std::string ConfigReader::Either(const std::string& key, const std::string& other) {
  Require(!Has(key) || !Has(other) || *Find(key) == *Find(other), key,
          absl::StrCat("its other spelling, ", other, ", differs"));
  first_spellings_[other] = key;
  return Has(other) ? other : key;
}

int ConfigReader::Count(const std::string& key, std::optional<int> fallback, int least) {
  const Json* value = Find(key);
  if (value == nullptr && fallback) return Record(key, *fallback);
  const bool valid = value != nullptr && IsCount(*value, least);
  Require(valid, key, absl::StrCat("it must be a whole number from ", least, " to ", kLargestCount));
  return Record(key, valid ? value->get<int>() : 1);
}

double ConfigReader::Positive(const std::string& key, std::optional<double> fallback) {
  const Json* value = Find(key);
  if (value == nullptr && fallback) return Record(key, *fallback);
  const bool valid =
      value != nullptr && value->is_number() && value->get<double>() >= FLT_MIN && value->get<double>() <= FLT_MAX;
  Require(valid, key, "it must be a positive number");
  return Record(key, valid ? value->get<double>() : 1);
}

double ConfigReader::NotNegative(const std::string& key, double fallback) {
  return Has(key) && *Find(key) == 0 ? Record(key, 0.0) : Positive(key, fallback);
}

bool ConfigReader::Flag(const std::string& key, bool fallback) {
  if (IsNull(key)) return Record(key, false);  // transformers reads null as None, which is false in Python.
  const Json* value = Find(key);
  Require(value == nullptr || value->is_boolean(), key, "it must be true or false");
  return Record(key, value != nullptr && value->is_boolean() ? value->get<bool>() : fallback);
}

std::string ConfigReader::Text(const std::string& key, const std::string& fallback) {
  const Json* value = Find(key);
  Require(value == nullptr || value->is_string(), key, "it must be a string");
  return Record(key, value != nullptr && value->is_string() ? value->get<std::string>() : fallback);
}

std::string ConfigReader::OneOf(const std::string& key, const std::vector<std::string>& supported) {
  std::string value = Text(key, supported.front());
  Require(std::ranges::count(supported, value) > 0, key, "the supported values are: " + absl::StrJoin(supported, ", "));
  return value;
}

std::vector<int32_t> ConfigReader::Numbers(const std::string& key) {
  std::vector<int32_t> numbers;
  if (!Has(key)) return numbers;
  for (const Json& item : *Find(key)) {  // Iterating over a single value yields that value.
    Require(IsCount(item, 0), key, "it must hold whole numbers that are not negative");
    if (IsCount(item, 0)) numbers.push_back(item.get<int32_t>());
  }
  return Record(key, std::move(numbers));
}

std::vector<std::string> ConfigReader::Texts(const std::string& key) {
  std::vector<std::string> texts;
  if (!Has(key)) return texts;
  for (const Json& item : *Find(key)) {
    Require(item.is_string(), key, "it must hold strings");
    if (item.is_string()) texts.push_back(item.get<std::string>());
  }
  return Record(key, std::move(texts));
}

ConfigReader ConfigReader::Section(const std::string& key) {
  static const Json* const empty = new Json(Json::object());
  const auto object_or_empty = [](const Json* json) { return json != nullptr && json->is_object() ? json : empty; };
  const Json* value = Find(key);
  Require(value == nullptr || value->is_object(), key, "it must be an object");
  ConfigReader section(*object_or_empty(value), findings_, object_or_empty(Stored().Find(key)));
  section.path_ = absl::StrCat(path_, key, ".");
  return section;
}

ConfigReader ConfigReader::RecordingAs(const std::string& scope) const {
  ConfigReader copy = *this;
  copy.scope_ = scope + ".";
  return copy;
}

std::vector<std::string> ConfigReader::Keys() const {
  std::vector<std::string> keys;
  for (const auto& item : object_.items()) {
    if (!item.value().is_null()) keys.push_back(item.key());
  }
  return keys;
}

}  // namespace moiety
