// Every rank's half of balancing: the commands that read loads and move experts.
#pragma once

#include <functional>
#include <memory>

#include "runtime/worker/worker.h"

namespace moiety {

// Called on every rank's main thread once a layer has switched, to queue whatever else belongs in its slots.
using LayerSwitched = std::function<Status(int moe_layer)>;

class RankBalancer {
 public:
  // Collective, between Worker::Load and Worker::Start. Under --enable-eplb it reserves the move buffer. It must
  // live as long as the worker runs commands.
  static StatusOr<std::unique_ptr<RankBalancer>> Create(Worker& worker, LayerSwitched layer_switched);
  virtual ~RankBalancer() = default;
};

}  // namespace moiety
