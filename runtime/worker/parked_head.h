// Keeps the draft head's weights in host memory while sleep at level 2 discards all others. The push that follows the
// sleep comes from a trainer, which seldom has a draft head to send.
#pragma once

#include <map>
#include <vector>

#include "runtime/weights/parameter_table.h"

namespace moiety {

class ParkedHead {
 public:
  Status Save(const ParameterTable& table, Device& device);
  // Copies the saved weights back to the device. Does nothing if none are saved.
  Status Restore(Device& device);

 private:
  std::map<const View*, std::vector<char>> saved_;  // The bytes of each live matrix.
};

}  // namespace moiety
