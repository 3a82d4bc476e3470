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
  // The objects and `status` must outlive the reader. `path` goes before keys in messages. `stored` is `object` before
  // any overrides.
  ConfigReader(const nlohmann::json& object, Status& status, std::string path = "",
               const nlohmann::json* stored = nullptr)
      : object_(object), stored_(stored != nullptr ? *stored : object), status_(status), path_(std::move(path)) {}

  // Reads what the checkpoint itself says.
  ConfigReader Stored() const { return {stored_, status_, path_}; }
  bool Overridden(const std::string& key) const;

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
  const nlohmann::json& stored_;
  Status& status_;
  std::string path_;
  mutable std::set<std::string> asked_;
};

}  // namespace moiety
