// Remembers how the last adapter's tensors were matched to the model's layers. Matching tens of thousands of names is
// slow, and a trainer sends the same ones at every step.
#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "lora/adapter.h"

namespace moiety {

// Any thread may call.
class MatchCache {
 public:
  // If the config and every name, type and shape are as remembered, moves `tensors` into a new adapter with the
  // remembered match. Otherwise returns null and leaves `tensors` alone.
  std::shared_ptr<Adapter> Find(const std::string& config, TensorSet& tensors) const;
  // `adapter` must be as MatchAdapter returned it. The cache does not keep its bytes alive.
  void Remember(const std::string& config, const Adapter& adapter);

 private:
  mutable std::mutex mutex_;
  std::string config_;
  std::shared_ptr<const Adapter> last_;
};

}  // namespace moiety
