// Reads one rank's share of the sample of the base weights from its device.
#pragma once

#include <vector>

#include "kernels/device.h"
#include "runtime/policy/sample_plan.h"

namespace moiety {

// Over all ranks, the shares cover the whole sample exactly once.
struct RankSample {
  std::vector<Range> ranges;  // In the whole sample.
  // For the elements of those ranges, one after the other. Both hold the stored value, unless the weight is quantised:
  // they then bound the values that quantise to the stored code.
  std::vector<float> lowest;
  std::vector<float> highest;
};

// Any thread, while the weights are awake and neither change nor move.
StatusOr<RankSample> ReadRankSample(const ParameterTable& table, const SamplePlan& plan, Device& device);

}  // namespace moiety
