// Typed access to a config's values. The first bad value is kept as the error, and reads go on with a harmless one.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/status.h"

namespace moiety {

class ConfigReader {
 public:
  // `object` and `status` must outlive the reader. `path` goes before keys in messages.
  ConfigReader(const nlohmann::json& object, Status& status, std::string path = "")
      : object_(object), status_(status), path_(std::move(path)) {}

  // A key whose value is null counts as absent, except for IsNull.
  bool Has(const std::string& key) const;
  bool IsNull(const std::string& key) const;
  // Whichever of two spellings is present, `key` if neither. They must agree if both are.
  std::string Either(const std::string& key, const std::string& other);

  // Without a fallback, the key is required.
  int Count(const std::string& key, std::optional<int> fallback = {}, int least = 1);
  double Positive(const std::string& key, std::optional<double> fallback = {});
  double NotNegative(const std::string& key, double fallback);
  bool Flag(const std::string& key, bool fallback);
  std::string Text(const std::string& key, const std::string& fallback);
  // A list of non-negative integers, or a single one.
  std::vector<int32_t> Numbers(const std::string& key);
  std::vector<std::string> Texts(const std::string& key);
  ConfigReader Section(const std::string& key);
  std::vector<std::string> Keys() const;
  // The keys that have been looked up, present or not.
  std::vector<std::string> Asked() const { return {asked_.begin(), asked_.end()}; }

  // The key is absent or has one of these values.
  std::string OneOf(const std::string& key, const std::vector<std::string>& supported);
  // Records "`key` is <its value>, but `rule`" unless `holds`.
  void Require(bool holds, const std::string& key, const std::string& rule);

 private:
  const nlohmann::json* Find(const std::string& key) const;

  const nlohmann::json& object_;
  Status& status_;
  std::string path_;
  mutable std::set<std::string> asked_;
};

}  // namespace moiety
