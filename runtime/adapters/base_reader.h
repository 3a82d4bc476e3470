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
  // These come from one thread, and a change waits for comparisons under way.
  void SetAsleep(bool asleep);
  void SetWhole(bool whole);

 private:
  StatusOr<bool> Differs(const BaseCopy& copy);

  const ParameterTable& table_;
  Device& device_;
  std::shared_mutex mutex_;
  bool asleep_ = false;
  bool whole_ = true;
};

}  // namespace moiety
