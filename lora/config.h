// adapter_config.json, as PEFT writes it.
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

enum class Targeted { kYes, kNo, kUnknown };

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
  // "lora_B_layout": an expert's columns of a fused B lie together, as old Unsloth trained them.
  bool grouped_by_expert = false;

  // Whether that PEFT took the inputs of fused experts for their outputs. Nothing is known without a version.
  std::optional<bool> Reverses(bool transposed_experts) const;
  // `path` is a module's, or a parameter's for one in target_parameters.
  Scaling ScalingOf(std::string_view path) const;
  // By target_modules and the fields that narrow it.
  Targeted TargetsModule(std::string_view path) const;
  // Within modules_to_save.
  std::optional<int> SavesModule(std::string_view path) const;
};

// Refuses, by name, every field that would change the result and is not applied.
StatusOr<AdapterConfig> ParseAdapterConfig(std::string_view text);

}  // namespace moiety
