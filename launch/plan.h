// `moiety plan`: an expert map from a loads file, with no model and no device.
#pragma once

#include <optional>
#include <string>

#include "core/status.h"

namespace moiety {

struct PlanOptions {
  std::string loads;
  int ranks = 0;
  int slots = 0;
  int nodes = 1;
  int groups = 1;
  int num_shared_experts = 0;  // The last columns of the loads; they belong to no group.
  bool shared_pool = false;
  std::string current;
  std::optional<double> target;
  std::string output;
  std::string heatmap;  // An SVG file to write.
};

// Checks every option, and prints its figures to standard output.
Status RunPlan(const PlanOptions& options);

}  // namespace moiety
