// The command `moiety plan`, which computes an expert map from a loads file. It needs no model and no device.
#pragma once

#include <optional>
#include <string>

#include "core/status.h"

namespace moiety {

// The command's flags, which docs/balancing.md describes.
struct PlanOptions {
  std::string loads;
  int ranks = 0;
  int slots = 0;
  int nodes = 1;
  int groups = 1;
  int num_shared_experts = 0;  // How many of the last columns of the loads are shared experts.
  bool shared_pool = false;
  std::string current;
  std::optional<double> target;
  std::string output;
  std::string heatmap;  // An SVG file to write.
};

// Checks the options, writes the map, and prints the imbalance before and after to standard output.
Status RunPlan(const PlanOptions& options);

}  // namespace moiety
