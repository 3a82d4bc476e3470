// Comparing the copies of base weights that PEFT saves beside an adapter with the live ones.
#pragma once

#include <shared_mutex>

#include "lora/adapter.h"
#include "runtime/weights/parameter_table.h"

namespace moiety {

// Any thread.
class BaseReader {
 public:
  BaseReader(const ParameterTable& table, Device& device) : table_(table), device_(device) {}

  // Sets `differs` of each copy by this rank's share, in the stored type.
  Status Compare(std::vector<BaseCopy>& copies);
  // Waits for comparisons under way.
  void SetAsleep(bool asleep);

 private:
  StatusOr<bool> Differs(const BaseCopy& copy);

  const ParameterTable& table_;
  Device& device_;
  std::shared_mutex mutex_;
  bool asleep_ = false;
};

}  // namespace moiety
