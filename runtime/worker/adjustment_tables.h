// The device's tables of each sequence's logit biases and token counts, which the sampler reads. A sequence's rows are
// written when it is admitted, and only if its request uses them.
//
// A row of counts is as long as the vocabulary, so it is allocated only when a sequence index first needs it. Sleep
// releases it with the KV cache.
#pragma once

#include <functional>
#include <vector>

#include "kernels/arena.h"
#include "kernels/backend.h"
#include "runtime/engine/step_plan.h"
#include "runtime/options/options.h"

namespace moiety {

class AdjustmentTables {
 public:
  void Plan(const EngineLimits& limits, Arena& arena);

  // SampleArgs describes these two.
  View biases() const { return biases_; }
  int32_t* const* counts() const { return count_addresses_.as<int32_t*>(); }

  // The size of a staging buffer that holds any one sequence's adjustments.
  int64_t staging_words() const { return biases_.cols + count_updates_.cols; }
  // Queues the writes, through `staging`: I32 [1, staging_words()] from AllocateHost. If that fills up, it calls
  // `finish_queue`, which must wait for all queued work, and uses it again.
  void Upload(const std::vector<LogitAdjustments>& sequences, View staging, Backend& backend,
              const std::function<void()>& finish_queue);

 private:
  // The counts of one sequence index, in memory that the device can use.
  View CountsOf(int32_t sequence_index, Device& device);

  int vocabulary_ = 0;
  bool warned_ = false;
  View biases_;
  std::vector<Buffer> counts_;  // By sequence index; null until it is needed.
  View count_addresses_;        // The device's copy of those pointers.
  View count_updates_;          // Room for one sequence's LogitAdjustments::counts.
};

}  // namespace moiety
