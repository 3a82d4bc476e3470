// Typed access to the values of a config.json. After a bad value, the reader records the error and returns a harmless
// value, so that the code for a family needs no error paths.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/status.h"

namespace moiety {

// The section in which a multimodal model's config holds that of its text model.
inline constexpr char kTextConfig[] = "text_config";

// Parses the text of a config.json. Python writes a bare Infinity, which is not JSON, into Mamba-2's limits on the time
// step. That becomes {"__float__": "Infinity"}, as transformers 5 spells it.
StatusOr<nlohmann::json> ParseConfig(std::string text);

// What a reader and the readers of its sections have found.
struct ConfigFindings {
  struct Value {
    std::string path;  // The key as this config spells it, with its sections.
    std::string text;  // The value that was used, as JSON. It is the default if the key is absent.
  };

  Status status;  // The first error.
  // Indexed by a name that does not depend on the key's spelling or section, so that two configs can be compared.
  std::map<std::string, Value> values;
  std::set<std::string> asked;  // The keys that have been looked up, present or not, with their sections.
};

class ConfigReader {
 public:
  // `stored` is the checkpoint's own config, if `object` is that config with --hf-overrides applied. The arguments must
  // outlive the reader.
  ConfigReader(const nlohmann::json& object, ConfigFindings& findings, const nlohmann::json* stored = nullptr)
      : object_(object), stored_(stored != nullptr ? *stored : object), findings_(findings) {}

  // A reader of the checkpoint's own config, without overrides.
  ConfigReader Stored() const;
  bool Overridden(const std::string& key) const;

  // A key whose value is null counts as absent, except in IsNull and Flag.
  bool Has(const std::string& key) const;
  bool IsNull(const std::string& key) const;
  // Whether the key's value equals that of the JSON text.
  bool Equals(const std::string& key, const char* json) const;
  // Returns whichever of two spellings of a key is present, or `key` if neither is. If both are, they must agree.
  std::string Either(const std::string& key, const std::string& other);

  // A key without a fallback is required.
  int Count(const std::string& key, std::optional<int> fallback = {}, int least = 1);
  double Positive(const std::string& key, std::optional<double> fallback = {});
  double NotNegative(const std::string& key, double fallback);
  bool Flag(const std::string& key, bool fallback);
  std::string Text(const std::string& key, const std::string& fallback);
  // Reads a text that must be one of `supported`. The first of them is the default.
  std::string OneOf(const std::string& key, const std::vector<std::string>& supported);
  // These read a list, or a single value as a list of one. The numbers must be whole and not negative.
  std::vector<int32_t> Numbers(const std::string& key);
  std::vector<std::string> Texts(const std::string& key);

  // A reader of a nested object, which is empty if the key is absent.
  ConfigReader Section(const std::string& key);
  // A copy that records its values apart from other readers', for a config that has the same keys in two sections.
  ConfigReader RecordingAs(const std::string& scope) const;
  std::vector<std::string> Keys() const;

  // Unless `holds`, records the error "`key` is <its value>, but `rule`".
  void Require(bool holds, const std::string& key, const std::string& rule);

 private:
  const nlohmann::json* Find(const std::string& key) const;
  template <typename Value>
  Value Record(const std::string& key, Value value);

  const nlohmann::json& object_;
  const nlohmann::json& stored_;
  ConfigFindings& findings_;
  std::string path_;                                    // The sections that lead here, each followed by a dot.
  std::string scope_;                                   // From RecordingAs.
  std::map<std::string, std::string> first_spellings_;  // For each `other` that Either was given, its `key`.
};

}  // namespace moiety
