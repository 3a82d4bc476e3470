#include "runtime/models/config_reader.h"

#include <absl/strings/str_join.h>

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

}  // namespace

const Json* ConfigReader::Find(const std::string& key) const {
  asked_.insert(key);
  const auto found = object_.find(key);
  return found == object_.end() || found->is_null() ? nullptr : &*found;
}

bool ConfigReader::Has(const std::string& key) const { return Find(key) != nullptr; }

bool ConfigReader::Overridden(const std::string& key) const {
  const Json* value = Find(key);
  const Json* stored = Stored().Find(key);
  return value == nullptr || stored == nullptr ? value != stored : *value != *stored;
}

bool ConfigReader::IsNull(const std::string& key) const { return object_.contains(key) && !Has(key); }

void ConfigReader::Require(bool holds, const std::string& key, const std::string& rule) {
  if (holds) return;
  const std::string value =
      Has(key) ? Find(key)->dump(-1, ' ', /*ensure_ascii=*/true).substr(0, kLongestValue) : "not set";
  status_.Update(Invalid(path_, key, " is ", value, ", but ", rule));
}

std::string ConfigReader::Either(const std::string& key, const std::string& other) {
  Require(!Has(key) || !Has(other) || *Find(key) == *Find(other), key,
          absl::StrCat("its other spelling, ", other, ", differs"));
  return Has(other) ? other : key;
}

int ConfigReader::Count(const std::string& key, std::optional<int> fallback, int least) {
  const Json* value = Find(key);
  if (value == nullptr && fallback) return *fallback;
  const bool valid = value != nullptr && IsCount(*value, least);
  Require(valid, key, absl::StrCat("it must be a whole number from ", least, " to ", kLargestCount));
  return valid ? value->get<int>() : 1;
}

double ConfigReader::Positive(const std::string& key, std::optional<double> fallback) {
  const Json* value = Find(key);
  if (value == nullptr && fallback) return *fallback;
  const bool valid =
      value != nullptr && value->is_number() && value->get<double>() >= FLT_MIN && value->get<double>() <= FLT_MAX;
  Require(valid, key, "it must be a positive number");
  return valid ? value->get<double>() : 1;
}

double ConfigReader::NotNegative(const std::string& key, double fallback) {
  return Has(key) && *Find(key) == 0 ? 0 : Positive(key, fallback);
}

bool ConfigReader::Flag(const std::string& key, bool fallback) {
  if (IsNull(key)) return false;  // As Python takes None.
  const Json* value = Find(key);
  Require(value == nullptr || value->is_boolean(), key, "it must be true or false");
  return value != nullptr && value->is_boolean() ? value->get<bool>() : fallback;
}

std::string ConfigReader::Text(const std::string& key, const std::string& fallback) {
  const Json* value = Find(key);
  Require(value == nullptr || value->is_string(), key, "it must be a string");
  return value != nullptr && value->is_string() ? value->get<std::string>() : fallback;
}

std::vector<int32_t> ConfigReader::Numbers(const std::string& key) {
  std::vector<int32_t> numbers;
  if (!Has(key)) return numbers;
  for (const Json& item : *Find(key)) {  // A lone value iterates as itself.
    Require(IsCount(item, 0), key, "it must hold whole numbers that are not negative");
    if (IsCount(item, 0)) numbers.push_back(item.get<int32_t>());
  }
  return numbers;
}

std::vector<std::string> ConfigReader::Texts(const std::string& key) {
  std::vector<std::string> texts;
  if (!Has(key)) return texts;
  for (const Json& item : *Find(key)) {
    Require(item.is_string(), key, "it must hold strings");
    if (item.is_string()) texts.push_back(item.get<std::string>());
  }
  return texts;
}

ConfigReader ConfigReader::Section(const std::string& key) {
  static const Json* const empty = new Json(Json::object());
  const Json* value = Find(key);
  Require(value == nullptr || value->is_object(), key, "it must be an object");
  return {value != nullptr && value->is_object() ? *value : *empty, status_, absl::StrCat(path_, key, ".")};
}

std::vector<std::string> ConfigReader::Keys() const {
  std::vector<std::string> keys;
  for (const auto& item : object_.items()) {
    if (!item.value().is_null()) keys.push_back(item.key());
  }
  return keys;
}

std::string ConfigReader::OneOf(const std::string& key, const std::vector<std::string>& supported) {
  std::string value = Text(key, supported.front());
  Require(std::ranges::count(supported, value) > 0, key, "the supported values are: " + absl::StrJoin(supported, ", "));
  return value;
}

}  // namespace moiety
