// The whole sample of the base weights, and its translation into a trainer's tensor names and shapes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/policy/rank_sample.h"

namespace moiety {

// Ordered as SamplePlan says, with the meaning of RankSample's members.
struct BaseSample {
  uint64_t commit_id = 0;
  std::vector<float> lowest;
  std::vector<float> highest;
};

BaseSample JoinRankSamples(const SamplePlan& plan, const std::vector<RankSample>& ranks);

// Row-major indices into a tensor: `count` of them, from `first` on and `step` apart.
struct IndexRun {
  int64_t first = 0;
  int64_t step = 0;
  int64_t count = 0;
};

// SampleBaseResponse in policy.proto describes the members.
struct PlacedSample {
  std::vector<int64_t> counts;
  std::vector<IndexRun> runs;
  std::vector<float> lowest;
  std::vector<float> highest;
  std::vector<std::string> absent;
};

// Finds the sampled elements in a trainer's tensors, whose data is not read. It refuses a tensor that a push of base
// weights would refuse for its name or shape.
StatusOr<PlacedSample> PlaceSample(const ParameterTable& table, const SamplePlan& plan, const BaseSample& sample,
                                   const std::vector<HostTensor>& tensors);

}  // namespace moiety
