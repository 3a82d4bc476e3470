// Parses adapter_config.json as PEFT writes it, and answers what it says about each module.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/status.h"
#include "lora/patterns.h"

namespace moiety {

struct Scaling {
  int rank = 0;
  float scale = 0;
};

// kUnknown if the config lists no targets, or uses a regular expression that only Python can run.
enum class Targeted { kYes, kNo, kUnknown };

// The order of the columns of B, where one B holds all of a layer's experts.
enum class BLayout {
  kRankMajor,  // PEFT's: expert e of E has the columns e, e + E, e + 2E, and so on.
  kByExpert,   // Each expert's columns are adjacent, as in older versions of Unsloth.
  kUnknown,    // Unsloth wrote the config, and it has no "lora_B_layout".
};

struct AdapterConfig {
  int rank = 8;
  double alpha = 8;
  bool use_rslora = false;
  bool lora_bias = false;
  bool ensure_weight_tying = false;
  PatternMap rank_pattern;
  PatternMap alpha_pattern;

  bool all_linear = false;
  PathSet target_modules;
  PathSet exclude_modules;
  PathSet target_parameters;
  std::vector<int64_t> layers_to_transform;
  std::vector<std::string> layers_pattern;
  std::vector<std::string> modules_to_save;

  std::optional<std::array<int, 3>> peft_version;
  BLayout b_layout = BLayout::kRankMajor;

  // Whether the version of PEFT that saved the adapter swapped the inputs and outputs of fused experts, or nullopt if
  // the config names no version. `transposed_experts` says that the model stores them as [in, out].
  std::optional<bool> Reverses(bool transposed_experts) const;
  // `path` is a module's, or a parameter's for one in target_parameters.
  Scaling ScalingOf(std::string_view path) const;
  // Whether target_modules covers the module, after the fields that narrow it.
  Targeted TargetsModule(std::string_view path) const;
  // The index of the entry of modules_to_save that names the module, if any does.
  std::optional<int> SavesModule(std::string_view path) const;
};

// Refuses, by name, every field that would change the result and is not applied.
StatusOr<AdapterConfig> ParseAdapterConfig(std::string_view text);

}  // namespace moiety
