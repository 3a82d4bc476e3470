// Remembers how the last adapter was matched. A trainer sends the same tens of thousands of names at every step.
#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "lora/adapter.h"

namespace moiety {

// Any thread.
class MatchCache {
 public:
  // If the config and every name, type and shape are as remembered: that match, made of `tensors`, which it takes.
  // Otherwise null.
  std::shared_ptr<Adapter> Find(const std::string& config, TensorSet& tensors) const;
  // `adapter` must be as MatchAdapter returned it. Its bytes are not held.
  void Remember(const std::string& config, const Adapter& adapter);

 private:
  mutable std::mutex mutex_;
  std::string config_;
  std::shared_ptr<const Adapter> last_;
};

}  // namespace moiety
