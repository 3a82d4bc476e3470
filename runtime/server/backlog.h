// The queue of outputs that one Generate call has yet to send to its client.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <deque>
#include <utility>
#include <vector>

#include "runtime/engine/request.h"

namespace moiety {

// The queued outputs of one sample are joined, so a client that falls behind gets fewer and longer ones.
class Backlog {
 public:
  void Add(Output output);
  // Removes and returns the oldest outputs, stopping once their size has reached `bytes`.
  std::vector<Output> Take(int64_t bytes);

  bool empty() const { return outputs_.empty(); }
  int64_t bytes() const { return bytes_; }

 private:
  std::deque<Output> outputs_;
  absl::flat_hash_map<std::pair<int, int>, Output*> by_sample_;
  int64_t bytes_ = 0;
};

}  // namespace moiety
