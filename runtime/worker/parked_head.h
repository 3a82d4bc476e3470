// Keeps the draft head on the host while the other weights are discarded, since trainers seldom have one to push.
#pragma once

#include <map>
#include <vector>

#include "runtime/weights/parameter_table.h"

namespace moiety {

class ParkedHead {
 public:
  Status Save(const ParameterTable& table, Device& device);
  // Does nothing unless the head was saved.
  Status Restore(Device& device);

 private:
  std::map<const View*, std::vector<char>> saved_;
};

}  // namespace moiety
