// Every rank's half of balancing: the commands that read loads and move experts.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "runtime/worker/worker.h"

namespace moiety {

// Called on the main thread once a layer has switched, with this rank's slots (numbered from 0) that hold another
// expert now. It queues whatever else belongs in them.
using SlotsChanged = std::function<Status(int moe_layer, std::span<const int> local_slots)>;

class RankBalancer {
 public:
  // Collective, between Worker::Load and Worker::Start. Under --enable-eplb it reserves the move buffer. It must
  // live as long as the worker runs commands.
  static StatusOr<std::unique_ptr<RankBalancer>> Create(Worker& worker, SlotsChanged slots_changed);
  virtual ~RankBalancer() = default;
};

}  // namespace moiety
